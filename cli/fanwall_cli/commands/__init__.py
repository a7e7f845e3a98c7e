"""Each module defines `app`, whose commands join the top level."""

"""`fanwall replay`: a capture through the real switch, controller and servers."""

"""`fanwall bench prefilter`: what a tail packet costs the prefilter, and plain Suricata."""

"""Runs p4c on the P4 source: `python -m fanwall.p4c --help`."""

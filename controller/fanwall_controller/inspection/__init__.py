"""Inspection servers: `servers` tracks which live, and `placement` gives them their work."""

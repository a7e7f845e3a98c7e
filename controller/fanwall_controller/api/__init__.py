"""The control socket. `server` serves it, and the other modules hold its operations."""

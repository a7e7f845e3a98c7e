"""The inspection servers: which are alive, and which is home or helper to what."""

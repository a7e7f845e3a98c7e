"""Mininet labs and the demo."""

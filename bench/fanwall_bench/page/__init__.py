"""Regenerates the figures and plots of docs/performance.md: `make performance`."""

"""Benchmarks of the controller, and of the commands that users run."""

"""Benchmarks of the switch and the controller alone: sessions that no server inspects."""

"""Benchmarks of forwarding in the switch, for sessions that no server inspects."""

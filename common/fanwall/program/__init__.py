"""A compiled P4 program, and its table entries."""

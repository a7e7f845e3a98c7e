"""A soak: mixed real traffic through a lab, with a fault or commit every few seconds."""

"""The connection to the switch, and the means to read and write its tables."""

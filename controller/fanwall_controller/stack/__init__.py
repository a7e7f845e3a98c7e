"""The firewall's own Linux stack: a network namespace with a TAP twin of each routed interface."""

"""The network namespace of the firewall's own stack: keeping it alive, and getting into it."""

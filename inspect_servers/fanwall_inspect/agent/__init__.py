"""The agent: the C program between the switch and a server's Suricata."""

"""fanwall: a firewall made of a P4 switch and stock Suricata servers."""

"""What a running firewall reports: its log, its alerts and its metrics."""

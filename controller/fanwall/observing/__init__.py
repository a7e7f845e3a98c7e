"""What an operator sees of a running firewall: its logs, alerts, metrics and terminal views."""

"""Files of Suricata rules, which both the controller and the servers read."""

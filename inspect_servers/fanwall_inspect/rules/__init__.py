"""Reading Suricata rules, and working out where each has to run."""

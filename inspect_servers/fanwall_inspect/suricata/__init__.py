"""Configuring and running stock Suricata."""

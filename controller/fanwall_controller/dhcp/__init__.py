"""DHCP and router advertisements, by dnsmasq and udhcpc in the firewall's own stack."""

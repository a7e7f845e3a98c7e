"""What the PTF tests share. They play the hosts, the servers and the controller."""

"""`fanwall up`: the switch, the controller and the servers on one Linux machine."""

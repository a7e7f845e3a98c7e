"""The controller. `service` starts it, and `daemon` keeps it connected to the switch."""

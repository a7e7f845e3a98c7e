"""Sessions: `table` holds them, `nat` chooses their NAT ports, and `expiry` ends the idle ones."""

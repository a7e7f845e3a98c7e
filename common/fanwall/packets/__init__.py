"""Reading, rewriting and making the few packets that pass through the controller."""

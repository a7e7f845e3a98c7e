"""Labs, replay and the demo."""

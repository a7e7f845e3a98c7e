"""Packets that the switch sends here. `punts` dispatches them; `first_packets` judges new flows."""

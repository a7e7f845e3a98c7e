"""The packets that the switch sends to the controller. `punts` takes them all."""

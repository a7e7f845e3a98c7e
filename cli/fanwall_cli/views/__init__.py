"""The controller's answers as text for a terminal."""

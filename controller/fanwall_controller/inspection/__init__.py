"""Inspection servers: `servers` tracks which live; `homes_and_helpers` picks one for each job."""

"""The policy language: its loader, what it decides, and the table entries that enforce it."""

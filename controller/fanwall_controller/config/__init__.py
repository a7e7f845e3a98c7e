"""The policy and block lists in force, their revisions, and their storage."""

"""The routes in force: their next hops' health, and those that the stack's daemons learn."""

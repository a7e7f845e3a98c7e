"""An inspection server: the agent, and the Suricatas beside it."""

"""An inspection server: the agent, and the Suricata beside it."""

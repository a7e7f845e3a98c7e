"""An active/standby pair: the roles, the link between the two, and what is copied over it."""

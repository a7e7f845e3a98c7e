"""The one kind of error that users see."""


class FanwallError(Exception):
    """A failure whose message names the cause and, where there is one, the fix."""

"""What the control socket offers. Each public coroutine method of these classes is an operation."""

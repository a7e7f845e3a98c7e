"""`fanwall simulate`: how many servers some traffic needs, and what spreading would gain."""

"""The embedded switch: runs any v1model program that it can translate, and serves P4Runtime."""

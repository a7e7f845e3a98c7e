"""The embedded switch: BMv2 JSON translated to C, behind standard P4Runtime."""

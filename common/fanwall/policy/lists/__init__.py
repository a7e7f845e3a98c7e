"""The formats of block-list files. Each parser raises Invalid for an ambiguous entry."""

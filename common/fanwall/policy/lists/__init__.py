"""The formats of block-list files. Each reads an entry whole, or raises Invalid."""

"""Sessions: opening, translating, limiting and ending them."""

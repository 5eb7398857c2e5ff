"""Rounding to 8 bits, and changes of format and layout."""

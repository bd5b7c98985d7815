"""Rows of tokens, and how they are packed into one forward pass."""

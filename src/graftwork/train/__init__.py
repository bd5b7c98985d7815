"""Losses, the optimizer and its schedule."""

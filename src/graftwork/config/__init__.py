"""Typed settings, and reading them from recipes and overrides."""

"""Base weights, adapter formats and resumable state on disk."""

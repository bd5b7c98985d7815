"""The Tinker API, under /api/v1."""

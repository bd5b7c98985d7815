"""The kinds of environment. This code runs in worker processes, and imports no torch."""

"""Runs rewards, environments and agents in worker processes, where they can hang or die without harm to the run."""

"""What a run shows: progress, trackers and the report page."""

"""From prompts to groups of rollouts: samples, or episodes of many turns, with their rewards."""

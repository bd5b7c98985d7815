"""What a recipe will take, worked out from config.json alone."""

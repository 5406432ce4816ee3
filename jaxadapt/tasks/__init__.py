"""Tasks: an objective on a space, or a network with its data, as values."""

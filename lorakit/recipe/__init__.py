"""A run's settings: the keys, the YAML file that gives them, and their schema."""

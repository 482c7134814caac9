"""The folder on disk: atomic save, checked load, merge."""

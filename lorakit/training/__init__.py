"""A training run. Start with fit.py."""

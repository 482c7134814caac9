"""Keeping private values out of the training data, and finding those that a model has learned."""

"""Measuring a model: its loss, and how much it copies."""

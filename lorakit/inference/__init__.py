"""Using a model: generating text and scoring it."""

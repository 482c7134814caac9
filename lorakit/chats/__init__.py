"""People's messages: the messengers' exports, and keeping what is private out of the model."""

"""Using a model: generating text, chatting, and scoring the answers."""

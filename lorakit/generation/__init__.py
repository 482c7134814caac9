"""Making a model write: sampling, and the chat session."""

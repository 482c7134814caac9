"""The Trainer subclass, and what feeds and watches it."""

"""The folder on disk: what it holds, opening it, and writing it safely."""

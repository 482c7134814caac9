"""Anything that data.train can name, as rows."""

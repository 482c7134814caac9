"""Everything drawn for people."""

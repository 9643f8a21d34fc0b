"""Alt-text and tokens."""

"""Where samples come from, and which rank reads which."""

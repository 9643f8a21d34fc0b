"""Plans a job and runs it, whatever its function and its sink."""

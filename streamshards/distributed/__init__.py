"""This process's place among the ranks."""

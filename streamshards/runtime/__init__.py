"""Runs a recipe: the plan, the workers, and one pass."""

"""Running a recipe: threads, processes, devices and ranks."""

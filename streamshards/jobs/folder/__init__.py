"""The output folder of a job, and what it records."""

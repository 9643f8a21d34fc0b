"""What happens to samples and batches, one file a stage."""

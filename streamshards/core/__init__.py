"""What all layers share: errors, limits, seeds, names and digests."""

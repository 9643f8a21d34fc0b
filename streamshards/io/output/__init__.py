"""Files that appear whole, on a disk or in a store."""

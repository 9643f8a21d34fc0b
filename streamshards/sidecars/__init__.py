"""The files beside the shards, as jobs write them and `join` reads them."""

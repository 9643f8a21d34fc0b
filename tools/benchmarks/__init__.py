"""Benchmarks. Each compares things in interleaved rounds of one run."""

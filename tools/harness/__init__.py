"""What the tests, the benchmarks and the demo share: a real Triton, clients for it, and small graphs."""

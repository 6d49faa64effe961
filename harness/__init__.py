"""What the tests and the benchmarks share: a real broker, ranks as threads, events and scenarios."""

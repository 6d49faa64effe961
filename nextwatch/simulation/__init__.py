"""A made-up video site, for the demo, the tests and the benchmarks."""

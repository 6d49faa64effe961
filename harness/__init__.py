"""What the tests and the benchmarks share: a real broker, ranks as threads, events and scenarios."""

# For whatever does not judge the quality of a model. On a small stream, more rehearsal would take most of the time.
LITTLE_REHEARSAL = "retrieval.rehearsal=0.25"

"""The first step of input: sources fetch bytes from files or Kafka, unchanged, and keep track of their position."""

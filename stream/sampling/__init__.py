"""Which samples are trained on, and the samples as a table."""

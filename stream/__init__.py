"""Events in, samples out: sources, the schema, the join, sampling and features."""

"""The third step of input: decoded rows are mapped to the event schema, typed and validated."""

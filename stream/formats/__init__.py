"""The second step of input: formats decode a source's bytes into rows, and know nothing of what the fields mean."""

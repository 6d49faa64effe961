"""Item vectors in, a searchable index out."""

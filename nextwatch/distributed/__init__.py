"""Several trainers, one model. Each rank holds some users, learns from them, and merges with the others in rounds."""

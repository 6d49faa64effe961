"""Samples in, weights out: the retrieval towers and the watch-time ranker."""

"""The watch-time ranker."""

"""Deduplicates events, and joins impressions with their outcomes."""

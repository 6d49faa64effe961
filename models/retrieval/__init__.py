"""Candidate generation: the two towers."""

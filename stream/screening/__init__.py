"""Gives each event its time, sets aside those that cannot be used, and accounts for all."""

"""What every part builds on: compiled loops, hashes, array containers, saved state and errors."""

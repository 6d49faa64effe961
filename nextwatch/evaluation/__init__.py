"""Test-then-train measures of quality: over a log for `evaluate`, and rolling for the daemon."""

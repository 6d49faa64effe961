"""From bytes and data frames to rows whose values are not yet understood."""

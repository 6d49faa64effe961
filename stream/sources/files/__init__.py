"""Finding log files, and replaying them in time order."""

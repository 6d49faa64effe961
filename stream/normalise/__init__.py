"""From the bytes and tables that people have to clean events."""

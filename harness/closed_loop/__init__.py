"""A closed loop on the simulated site: a contestant serves the pages, and learns only from what it has shown."""

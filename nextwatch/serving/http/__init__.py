"""`nextwatch serve`: the HTTP interface, and the page for the operator."""

"""The online feature store: the state of users and items, and the features that are computed from it."""

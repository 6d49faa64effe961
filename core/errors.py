"""Errors whose message is meant for the user."""


class NextwatchError(Exception):
    """The work failed for a reason that the message names."""


class ConfigError(NextwatchError):
    """A setting or an argument is wrong."""


class InputError(NextwatchError):
    """The events cannot be read as they are."""

"""Errors that are caused by the user's input, and not by a bug."""


class InputError(ValueError):
    """Bad input. A command prints it as one line and exits with status 2."""


class SettingError(InputError):
    """A keyword of `init()` or a `RANKWATCH_*` variable has a bad value."""

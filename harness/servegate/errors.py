"""The error for bad input, which every front end prints without a traceback."""


class InputError(Exception):
    """A file or an option is wrong. The message names it and says how to fix it."""

"""Errors that a user can act on. The command line prints them without a traceback."""


class InputError(Exception):
    """A file or setting is wrong. The message names it, and the remedy."""


class SlideError(InputError):
    """One slide cannot be read."""


class NoTissueError(SlideError):
    """A slide was read, and holds nothing to judge."""

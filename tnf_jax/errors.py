"""Ways in which training ends without a usable model."""

from data_prep.errors import InputError


class Collapsed(InputError):
    """The model calls nearly everything one class."""


class Diverged(InputError):
    """The loss stopped being finite."""


class Preempted(InputError):
    """The run was asked to stop, and saved its state."""

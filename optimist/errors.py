class RunError(RuntimeError):
    """A run cannot go on. The message gives the cause."""


class DivergedError(RunError):
    """The loss, the weights or a hint is no longer finite."""

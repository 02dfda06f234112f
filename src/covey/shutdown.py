"""How a process that is told to stop gets the time to close its environments."""

from collections.abc import Callable

is_command = False  # the process is the command line's own, and ends when the command does
requested = False  # the worker should stop before its next step
needs: Callable[[float], None] = lambda seconds: None  # noqa: E731  tells whoever waits for it


class Terminated(SystemExit):
    """Covey's own exit, as on a signal. Any other `SystemExit` in the user's code is a failure."""

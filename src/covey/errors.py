"""Covey's errors, and the wording that many of them share."""

import difflib
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from covey.shutdown import Terminated

_PACKAGE = str(Path(__file__).parent)


class CoveyError(Exception):
    """The base of every error that Covey raises."""


class UsageError(CoveyError):
    """A mistake in the call or the settings. The command exits with status 2."""


class NotFoundError(UsageError):
    """A file, a module or an environment that was named, and may lie in another directory."""


class UnknownArgumentError(UsageError):
    """An environment does not take the argument `key`."""

    key = ""


class RunError(CoveyError):
    """A failure while running. The command exits with status 1."""


class LateUsageError(UsageError, RunError):
    """A mistake that showed only once the run folder had changed, so the exit status is 1."""


class RaisedError(RunError):
    """An exception in the user's code, with its traceback as the text."""


class BuildingError(RaisedError):
    """One that came while an environment was built."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, with a leading space; empty if none is."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def listed(names: Sequence[str], most: int = 6) -> str:
    """As a sentence has them."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def unknown_argument(
    name: str, given: Iterable[str], complaint: str, known: Iterable[str] = ()
) -> UnknownArgumentError | None:
    """For the one among the `given` keys that the text of a `TypeError` blames, if any."""
    for key in given:
        if f"unexpected keyword argument {key!r}" in complaint:
            refusal = UnknownArgumentError(
                f"{name} takes no argument {key}.{suggestion(key, known)}"
            )
            refusal.key = key
            return refusal
    return None


def missing_extra(what: str, extra: str) -> UsageError:
    return UsageError(
        f"{what} needs Covey's {extra} extra. Install it with:\n"
        f'  {sys.executable} -m pip install "covey[{extra}]"'
    )


@contextmanager
def user_code(what: str, kind: type[RaisedError] = RaisedError) -> Iterator[None]:
    """Turn an exception into a `RunError` whose text holds the user's own traceback.

    Text survives the trip from a worker, which the exception itself may not.
    """
    try:
        yield
    except (CoveyError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        theirs = [
            frame
            for frame in report.stack
            if not frame.filename.startswith(_PACKAGE) and Path(frame.filename).stem != "contextlib"
        ]
        report.stack = traceback.StackSummary.from_list(theirs or report.stack)
        how = "called sys.exit" if isinstance(error, SystemExit) else "raised an exception"
        raise kind(f"{what} {how}.\n{''.join(report.format())}".strip()) from error

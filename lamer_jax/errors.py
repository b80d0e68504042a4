"""The one exception for faults that the user can mend."""


class LamerError(Exception):
    """Bad input. The message names the cause and the mend, and is shown without a traceback."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")

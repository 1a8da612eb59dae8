"""Messages that several parts give."""

import traceback


def located(error: BaseException) -> str:
    """The exception, with the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" at {frame.filename}:{frame.lineno}"
    return f"{type(error).__name__}: {error}{where}"


def require_version(where: str, found: object, known: int) -> None:
    if found != known:
        raise ValueError(f"{where} has format version {found}, and this release has {known}")

"""The errors that we raise on purpose, and the wording of errors from the user's code.

A recipe shows a ``BadInput`` as one message. Any other exception keeps its traceback.
"""

import os
import re
import sysconfig
import traceback
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging import WARNING, getLogger
from typing import Any

# What we catch from the user's code. Code that a model wrote may well call ``sys.exit``.
USER_EXCEPTIONS = (Exception, SystemExit)
# The folders of code that is not the user's.
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), os.path.dirname(__file__) + os.sep)

logged_faults: set[object] = set()  # of the machine, for as long as the process lives
user_faults: set[object] = set()  # of the user's code, until their next call or run

# Control codes, halves of surrogate pairs, and line and paragraph separators.
_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
# These change the direction of all the text after them.
_DIRECTION_OVERRIDES = {*map(chr, range(0x202A, 0x202F)), *map(chr, range(0x2066, 0x206A))}
_ESCAPE = re.compile(r"\\(?:\\|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class OptionName(str):
    """The name of an argument, as one part of an error's message.

    A recipe replaces it with the config key that stands for that argument.
    """


class BadInput(Exception):
    """The base of our input errors. The message is ``parts``, joined."""

    def __init__(self, *parts: str) -> None:
        super().__init__("".join(parts))
        self.parts = list(parts)

    def __str__(self) -> str:
        return "".join(self.parts)

    @property
    def args(self) -> tuple[str]:  # type: ignore[override]
        return (str(self),)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle would call the class with ``args``, and subclasses take other arguments."""
        return type(self).__new__, (type(self),), vars(self)

    def prefix(self, *parts: str) -> None:
        """Start the message with ``parts``, such as the file that the input came from."""
        self.parts[:0] = parts

    def rename(self, names: Mapping[str, str]) -> None:
        """Replace the ``OptionName``s in the message that ``names`` has another name for."""
        self.parts = [
            OptionName(names.get(part, part)) if isinstance(part, OptionName) else part
            for part in self.parts
        ]


class InputError(BadInput, ValueError):
    """A value, a file or a model that cannot be used."""


class InputTypeError(BadInput, TypeError):
    """A value of the wrong type."""


class BadOption(BadInput):
    """A fault in the argument or config key ``option``, with whose name the message starts."""

    def __init__(self, option: str, *problem: str) -> None:
        super().__init__(OptionName(option), " ", *problem)
        self.option = option


class OptionError(BadOption, InputError):
    pass


class OptionTypeError(BadOption, InputTypeError):
    pass


class BadModel(BadInput):
    """A model that cannot be run exactly. The message starts with the argument's name."""

    def __init__(self, problem: str) -> None:
        super().__init__(OptionName("model"), ": ", problem)


class ModelError(BadModel, InputError):
    pass


class ModelTypeError(BadModel, InputTypeError):
    pass


class PromptError(InputError):
    """A fault in the prompt that has the place ``index`` in its list."""

    def __init__(self, index: int, *problem: str) -> None:
        super().__init__(f"prompt {index} ", *problem)
        self.index = index

    def locate(self, where: str) -> None:
        """Name the prompt by its source, such as "prompts.csv, line 7", and not by its index."""
        self.parts[0] = f"{where}: the prompt "


class PromptTooLong(PromptError):
    """A prompt that fills the model's context."""


class Diverged(InputError):
    """Training has made the weights useless, or is about to."""


class NonFiniteLogits(PromptError, Diverged):
    """The model's weights give NaN or infinite logits."""


class UnknownKeys(InputError):
    """Config keys that nothing reads. ``problems`` has a line for each, by its dotted name."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        super().__init__("\n".join(problems.values()))
        self.problems = dict(problems)


class UserCodeError(InputError):
    """The user's own code raised ``__cause__``, whose traceback a recipe shows first."""


class WriteError(OSError):
    """A file of results could not be written. The message names it."""


@contextmanager
def model_named(name: str) -> Iterator[None]:
    """Errors about ``model`` call it ``name``, because it is a draft, value or reward model."""
    try:
        yield
    except BadInput as error:
        error.rename({"model": name})
        raise


@contextmanager
def user_code(label: str) -> Iterator[None]:
    """Blame any exception on the user's code that ``label`` names, such as "the loss"."""
    try:
        yield
    except USER_EXCEPTIONS as error:
        raise UserCodeError(f"{label} raised {summarise(error)}") from error


def summarise(error: BaseException) -> str:
    """The exception's type and message, and the user's last line, or else the one that raised."""
    summary = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):  # its message has the line already
        return summary
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([x for x in frames if not x.filename.startswith(_LIBRARIES)] or frames)[-1]
    return f"{summary} at {frame.filename}:{frame.lineno}"


def format_traceback(error: BaseException) -> str:
    """The exception as Python would print it, made safe for a terminal."""
    return printable("".join(traceback.format_exception(error)).rstrip())


def printable(text: str) -> str:
    """``text`` with its control codes spelled out, so a terminal shows them and obeys none."""
    return "".join(c if _is_safe(c) or c in "\n\t" else repr(c)[1:-1] for c in text)


def literal(value: object) -> str:
    """``repr(value)``, but harmless characters such as a no-break space stay as they are."""

    def restore(escape: re.Match[str]) -> str:
        digits = escape[0][2:]
        is_harmless = bool(digits) and _is_safe(chr(int(digits, 16)))
        return chr(int(digits, 16)) if is_harmless else escape[0]

    return _ESCAPE.sub(restore, repr(value))


def _is_safe(character: str) -> bool:
    is_control = unicodedata.category(character) in _UNSAFE_CATEGORIES
    return not is_control and character not in _DIRECTION_OVERRIDES


def require_version(where: str, found: object, newest: int) -> None:
    """Refuse a stored format that this release does not know."""
    if found not in range(1, newest + 1):
        raise InputError(f"{where} has format version {found}, and this release has {newest}")


def log_once(fault: object, message: str, seen: set = logged_faults, level: int = WARNING) -> None:
    """Tell the logger ``rollout`` of a fault that is not in ``seen``, by default this process's."""
    if fault not in seen:
        seen.add(fault)
        getLogger("rollout").log(level, printable(message))


def log_fault(message: str, error: BaseException, secret: str = "") -> None:
    """Show an exception of the user's code, once for each line that raises it."""
    frame, text = traceback.extract_tb(error.__traceback__)[-1], format_traceback(error)
    text = text.replace(secret, "KEY") if secret else text
    log_once((type(error), frame.filename, frame.lineno), f"{message}:\n{text}", user_faults)

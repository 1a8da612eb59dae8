"""Secrets that a config holds as text, such as a reward's ``api_key``."""

import re
from typing import Any

from rollout.app.config.trees import Tree, leaves, map_text

_SECRET_KEY = re.compile(
    r"(?:^|[._-]|api|access|auth|private)(?:key|token|secret|pass(?:word|wd|phrase)|pwd|"
    r"credential|auth(?:orization)?|cookie)s?(?:\.\d+)?$",
    re.IGNORECASE,
)
_NOT_SECRET_KEY = re.compile(r"(?:bos|eos|pad|unk|sep|mask|special|stop)_tokens?(?:\.\d+)?$")
# A key of a well-known service, a header's value, or a password or a key in a URL.
_SECRET_TEXT = re.compile(
    r"(?<![\w/.-])(?:sk-[\w-]{8,}|hf_[A-Za-z0-9]{30,})|(?<=Bearer )\S+|(?<=://)[^/@\s]+(?=@)"
    r"|(?:(?<=key=)|(?<=token=))[^&\s]+"
)
_HIDDEN = "(hidden)"


def secrets_in(tree: Tree) -> set[str]:
    """A ``${oc.env:...}`` is none, as it stays unresolved."""
    found = set()
    for key, value in leaves(tree):
        if isinstance(value, str) and value and "${oc.env" not in value:
            is_secret = _SECRET_KEY.search(key) and not _NOT_SECRET_KEY.search(key)
            found |= {value} if is_secret else set(_SECRET_TEXT.findall(value))
    return found


def without_secrets(value: Any, secrets: set[str]) -> Any:
    """The same text or tree, with each of the secrets hidden wherever it stands."""

    def hide(text: str) -> str:
        for secret in sorted(secrets, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _HIDDEN, text)
        return text

    return map_text(value, hide)

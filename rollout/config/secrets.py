"""Secrets that a config holds as text, such as a reward's ``api_key``."""

import re
from typing import Any

from rollout.config.trees import Tree, leaves

_SECRET_KEY = re.compile(
    r"(?:^|[._-]|api|access|auth|private|(?-i:(?<=[a-z])(?=[A-Z])))"
    r"(?:key|token|secret|pass(?:word|wd|phrase)|pwd|credential|auth(?:orization)?|cookie)s?(?:\.\d+)?$",
    re.IGNORECASE,
)
_NOT_SECRET_KEY = re.compile(r"(?:bos|eos|pad|unk|sep|mask|special|stop)_tokens?(?:\.\d+)?$")
# A key of a well-known service, a header's value, or a password or a key in a URL.
_SECRET_TEXT = re.compile(
    r"(?<![\w/.-])(?:sk-[\w-]{8,}|hf_[A-Za-z0-9]{30,})|(?<=Bearer )\S+|(?<=://)[^/@\s]+(?=@)"
    r"|(?:(?<=key=)|(?<=token=))[^&\s]+"
)
_VARIABLE = re.compile(r"\$\{oc\.env:[^,}]*(?:,\s*([^}]*))?\}")  # with its default
_HIDDEN = "(hidden)"


def secrets_in(tree: Tree) -> set[str]:
    """A ``${oc.env:...}`` stays unresolved, so only its default can be one."""
    found = set()
    for key, value in leaves(tree):
        is_secret = _SECRET_KEY.search(key) and not _NOT_SECRET_KEY.search(key)
        if isinstance(value, str):
            texts = _VARIABLE.findall(value) if "${oc.env" in value else [value]
            found |= set(texts if is_secret else _SECRET_TEXT.findall(" ".join(texts)))
        elif is_secret and isinstance(value, int) and value > 999 and "token" not in key.lower():
            found.add(str(value))
    return found - {"", "null"}


def without_secrets(value: Any, secrets: set[str]) -> Any:
    """The same text or tree, with each of the secrets hidden wherever it stands."""
    if isinstance(value, dict):
        return {key: without_secrets(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, secrets) for item in value]
    if not isinstance(value, str):
        return _HIDDEN if isinstance(value, int) and str(value) in secrets else value
    for secret in sorted(secrets, key=len, reverse=True):
        value = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _HIDDEN, value)
    return value

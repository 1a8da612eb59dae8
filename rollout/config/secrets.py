"""Secrets in a config: those typed in, such as a reward's ``api_key``, and ``${oc.env:...}``.

``config.yaml`` keeps the second kind unresolved. So that a resumed run notices a change,
``env_hashes.json`` has a slow, salted hash of each such value, by its config key.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollout.config.trees import Tree, leaves
from rollout.errors import InputError, require_version
from rollout.files import write_text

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
_HASHES, VERSION = "env_hashes.json", 1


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


def save_hashes(values: Mapping[str, Any], folder: Path) -> None:
    path, salt = folder / _HASHES, os.urandom(16)
    if not values:
        path.unlink(missing_ok=True)
        return
    hashes = {key: _hash(value, salt) for key, value in values.items()}
    write_text(path, json.dumps({"version": VERSION, "salt": salt.hex(), "hashes": hashes}))


def changed_variables(values: Mapping[str, Any], folder: Path) -> list[str]:
    """The keys whose values are not those that were saved. A folder may have none saved."""
    path = folder / _HASHES
    if not path.exists():
        return []
    try:
        saved = json.loads(path.read_bytes())
        version, hashes = saved["version"], dict(saved["hashes"])
        salt = bytes.fromhex(saved["salt"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot resume: {path} is damaged") from error
    require_version(f"cannot resume: {path}", version, VERSION)
    return [key for key in values if key in hashes and _hash(values[key], salt) != hashes[key]]


def _hash(value: Any, salt: bytes) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.pbkdf2_hmac("sha256", text.encode(), salt, 200_000).hex()

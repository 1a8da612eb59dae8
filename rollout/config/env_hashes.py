"""``env_hashes.json``, with which a resumed run notices that a ``${oc.env:...}`` has changed.

``config.yaml`` keeps such values unresolved, as they may be secrets. This file has a slow, salted
hash of each, by its config key.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollout.errors import InputError, require_version
from rollout.files import write_text

FILE_NAME, VERSION = "env_hashes.json", 1


def save(values: Mapping[str, Any], folder: Path) -> None:
    path, salt = folder / FILE_NAME, os.urandom(16)
    if not values:
        path.unlink(missing_ok=True)
        return
    hashes = {key: _hash(value, salt) for key, value in values.items()}
    write_text(path, json.dumps({"version": VERSION, "salt": salt.hex(), "hashes": hashes}))


def changed_keys(values: Mapping[str, Any], folder: Path) -> list[str]:
    """The keys whose values are not those that were saved. A folder may have none saved."""
    path = folder / FILE_NAME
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

"""The checks that a teacher can read the policy's samples."""

from typing import Any

from torch import nn

from rollout import hub
from rollout.errors import InputError, literal


def require_same_tokenizer(teacher: nn.Module, policy_tokenizer: Any) -> None:
    """Compare the two vocabularies, where the teacher came with a tokenizer.

    Added tokens are left out, as a base model and its chat version may name them differently.
    """
    config = getattr(teacher, "transformers_config", None) or getattr(teacher, "config", None)
    name = getattr(config, "name_or_path", "")
    if not (name and hasattr(policy_tokenizer, "get_vocab")):
        return
    try:
        teacher_tokenizer = hub.tokenizer(name)
    except ValueError:  # it was saved without one
        return
    ours, theirs = _ordinary_tokens(policy_tokenizer), _ordinary_tokens(teacher_tokenizer)
    for index in sorted(ours.keys() & theirs.keys()):
        if ours[index] != theirs[index]:
            raise InputError(
                f"teacher_model has another tokenizer than the policy: id {index} is "
                f"{literal(theirs[index])} for it, and {literal(ours[index])} for the policy"
            )


def _ordinary_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.get_added_vocab()
    return {index: token for token, index in tokenizer.get_vocab().items() if token not in added}

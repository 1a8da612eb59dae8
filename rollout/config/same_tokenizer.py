"""The check that a teacher, a value model or a reward model reads ids as the policy means them."""

from typing import Any

from torch import nn

from rollout import hub
from rollout.errors import InputError, literal
from rollout.models.tokenizers import wrap_tokenizer

_SAMPLE_TEXT = "The quick brown fox jumps over 13 lazy dogs, and doesn't look back."


def source_of(model: nn.Module) -> str:
    """The name or the folder that a model was loaded from, or nothing."""
    config = getattr(model, "transformers_config", None) or getattr(model, "config", None)
    return getattr(config, "name_or_path", "")


def require_same_tokenizer(key: str, source: str, policy_tokenizer: Any) -> None:
    """Compare the two vocabularies, if the model in ``source`` came with a tokenizer.

    Added tokens are left out, as a base model and its chat version may name them differently.
    """
    try:
        own = hub.tokenizer(source) if source else None
    except ValueError:  # it was saved without one
        return
    if own is None or not (theirs := _ordinary_tokens(own)):
        return
    problem = f"{key} has another tokenizer than the policy"
    if not hasattr(policy_tokenizer, "get_vocab"):  # torchtune's name no tokens
        policys = wrap_tokenizer(policy_tokenizer)
        if wrap_tokenizer(own).decode(policys.encode(_SAMPLE_TEXT)).strip() != _SAMPLE_TEXT:
            raise InputError(f"{problem}: it reads the policy's ids as other text")
        return
    ours = _ordinary_tokens(policy_tokenizer)
    for index in sorted(ours.keys() & theirs.keys()):
        if ours[index] != theirs[index]:
            raise InputError(
                f"{problem}: id {index} is {literal(theirs[index])} for it, and "
                f"{literal(ours[index])} for the policy"
            )


def _ordinary_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.get_added_vocab()
    return {index: token for token, index in tokenizer.get_vocab().items() if token not in added}

"""The checks that a teacher, a value model or a reward model can read the policy's ids."""

from functools import partial
from typing import Any

from torch import nn

from rollout import hub
from rollout.data.examples import Example
from rollout.errors import InputError, literal, model_named
from rollout.models import make_shadow
from rollout.models.images import images_in
from rollout.models.tokenizers import wrap_tokenizer

_SAMPLE_TEXT = "The quick brown fox jumps over 13 lazy dogs, and doesn't look back."


class Reader:
    """``folder`` is that of the model's checkpointer, where its tokenizer would be too."""

    def __init__(
        self, key: str, model: nn.Module, folder: str | None = None, *, scalar: bool = True
    ) -> None:
        with model_named(key):
            shadow = make_shadow(model, scalar=scalar)
        config = getattr(model, "transformers_config", None) or getattr(model, "config", None)
        self._key, self._source = key, str(folder or getattr(config, "name_or_path", ""))
        self._shadow_for = partial(make_shadow, model, scalar=scalar)
        self._vocab_size, self._context = shadow.vocab_size, shadow.context

    def require_fits(self, vocab_size: int, length: int) -> None:
        if self._vocab_size < vocab_size:
            problem = f"knows {self._vocab_size} tokens, and the policy can sample {vocab_size}"
            raise InputError(f"{self._key} {problem}")
        if self._context < length:
            raise InputError(
                f"{self._key} has a context of {self._context}, and the longest prompt with "
                f"max_generated_tokens needs {length}"
            )

    def require_sees(self, example: Example) -> None:
        if images := images_in(example.tokens):
            try:
                self._shadow_for(probe=images[0].sample).vocabulary.require_has(example.tokens)
            except InputError as error:
                error.prefix(f"{self._key} must read the policy's rows. {example.where} ")
                raise

    def require_same_tokenizer(self, policy_tokenizer: Any) -> None:
        """Compare the two vocabularies, if the model came with a tokenizer.

        Added tokens are left out, as a base model and its chat version may name them differently.
        """
        try:
            own = hub.tokenizer(self._source) if self._source else None
        except ValueError:  # it was saved without one
            return
        if own is None or not (theirs := _ordinary_tokens(own)):
            return
        problem = f"{self._key} has another tokenizer than the policy"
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

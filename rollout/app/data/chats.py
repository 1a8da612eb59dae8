"""From a dataset's rows to what the engine encodes: messages, and the template's arguments."""

import copy
import re
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from rollout.app.data.prompts import DatasetConfig, Prompt, PromptSet, local_path
from rollout.app.output.terminal import say
from rollout.engine.prompts import encode, is_surely_longer
from rollout.environments.building import Interaction
from rollout.errors import BadInput, InputError, OptionError
from rollout.models.chat import ChatSettings
from rollout.models.tokenizers import Tokenizer

_JINJA_TAG = re.compile(r"\{[{%]")
_CALL_FOR_THE_DATE = re.compile(
    r"""strftime_now\(\s*(?P<quote>['"])(?P<format>.*?)(?P=quote)\s*\)"""
)


def with_template(tokenizer: Any, template: str | None) -> Any:
    """A tokenizer with the config's ``chat_template``. ``tokenizer`` stays as it is."""
    if template is None:
        return tokenizer
    if not hasattr(tokenizer, "apply_chat_template"):
        raise InputError("chat_template needs a transformers tokenizer")
    if not _JINJA_TAG.search(template):
        path = local_path(template)
        try:
            template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"chat_template is no template, and no file to read: {error}"
            ) from error
        if not _JINJA_TAG.search(template):
            raise InputError(f"chat_template: {path} holds no Jinja template")
    changed = copy.copy(tokenizer)
    changed.chat_template = template
    return changed


def with_fixed_date(tokenizer: Any, date: datetime) -> Any:
    """A tokenizer whose chat template takes ``date`` for today. ``tokenizer`` stays as it is.

    transformers lets no function be passed to a template, so the template's text is changed.
    """

    def fix(template: str) -> str:
        return _CALL_FOR_THE_DATE.sub(
            lambda call: call["quote"] + date.strftime(call["format"]) + call["quote"], template
        )

    template = getattr(tokenizer, "chat_template", None)
    if "strftime_now" not in str(template):
        return tokenizer
    fixed = copy.copy(tokenizer)
    if isinstance(template, dict):  # several, by name
        fixed.chat_template = {name: fix(each) for name, each in template.items()}
    else:
        fixed.chat_template = fix(str(template))
    return fixed


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """How a run's config says that its rows become prompts."""

    tokenizer: Tokenizer
    dataset: DatasetConfig
    template_kwargs: dict[str, Any]  # a row's own take precedence
    special_tokens_as_text: bool | None
    interaction: Interaction  # its replies may be messages, even if no prompt is

    def apply(self, rows: PromptSet) -> PromptSet:
        """The rows that are short enough, with their ``inputs`` and all of their arguments."""
        if self.interaction.factories is not None:
            rows.spell_columns_as(self.interaction.factories.choice_columns)
        inputs: list[Any] = rows.inputs or as_chat(rows.prompts, self.tokenizer, self.dataset.chat)
        inputs = [self._with_system_prompt(x, rows.where(i)) for i, x in enumerate(inputs)]
        rows = replace(rows, inputs=inputs)
        rows = replace(rows, template_kwargs=self._template_kwargs(rows))
        if self.dataset.max_prompt_tokens is not None:
            rows = self._without_long_prompts(rows, self.dataset.max_prompt_tokens)
        return rows

    def _with_system_prompt(self, prompt: Any, where: str) -> Any:
        if self.dataset.system_prompt is None:
            return prompt
        if not _is_chat(prompt):
            raise InputError(
                f"{where}: the prompt is plain text, and dataset.system_prompt needs messages. Set "
                "dataset.chat=true."
            )
        if any(message["role"] in ("system", "developer") for message in prompt):
            return prompt
        return [{"role": "system", "content": self.dataset.system_prompt}, *prompt]

    def _template_kwargs(self, rows: PromptSet) -> list[dict[str, Any]]:
        if self.interaction.has_tools or self.interaction.schemas:
            return [self._kwargs_with_tools(rows, index) for index in range(len(rows.inputs))]
        if self.interaction.has_turns or any(map(_is_chat, rows.inputs)):
            common = self.template_kwargs
            return [common | own if own else common for own in rows.template_kwargs]
        advice = "needs prompts that are messages. Set dataset.chat=true."
        if self.template_kwargs:
            raise OptionError("chat_template_kwargs", advice)
        if any(rows.template_kwargs):
            raise InputError(f"{rows.source}: its tools or chat_template_kwargs column {advice}")
        return [{}] * len(rows.inputs)

    def _kwargs_with_tools(self, rows: PromptSet, index: int) -> dict[str, Any]:
        if not _is_chat(rows.inputs[index]):
            raise InputError(
                f"{rows.where(index)}: the prompt is plain text, and tools need messages. Set "
                "dataset.chat=true."
            )
        kwargs = self.template_kwargs | rows.template_kwargs[index]
        schemas = list(self.interaction.schemas_for(rows.columns[index], rows.where(index)))
        names = {schema["function"]["name"] for schema in schemas}
        schemas += [
            x for x in kwargs.get("tools") or () if x.get("function", x).get("name") not in names
        ]
        return kwargs | {"tools": schemas} if schemas else kwargs

    def _without_long_prompts(self, rows: PromptSet, limit: int) -> PromptSet:
        total = len(rows.inputs)
        kept = [index for index in range(total) if not self._is_longer(rows, index, limit)]
        if not kept:
            raise InputError(
                f"dataset.max_prompt_tokens ({limit}) leaves out all {total} prompts of "
                f"{rows.source}"
            )
        if len(kept) < total:
            say(
                f"Left out {total - len(kept)} of the {total} prompts of {rows.source}, for having "
                f"more than dataset.max_prompt_tokens={limit}"
            )
        return rows.select(kept)

    def _is_longer(self, rows: PromptSet, index: int, limit: int) -> bool:
        prompt = rows.inputs[index]
        settings = ChatSettings(rows.template_kwargs[index], self.special_tokens_as_text)
        if is_surely_longer(prompt, self.tokenizer, settings, limit):
            return True
        try:
            return len(encode(prompt, self.tokenizer, settings)) > limit
        except BadInput as error:
            error.prefix(f"{rows.where(index)}: the prompt ")
            raise


def as_chat(prompts: list[Prompt], tokenizer: Tokenizer, chat: bool | str) -> list[Prompt]:
    """The prompts for the engine: with ``chat``, each text becomes a user's message."""
    if chat is True and not tokenizer.has_chat_template:
        raise InputError("the tokenizer has no chat template, so set dataset.chat=false")
    if not (chat and tokenizer.has_chat_template):
        return prompts
    return [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in prompts]


def negative_prompts(
    texts: str | list[Prompt] | None, count: int, tokenizer: Tokenizer, chat: bool | str
) -> list[Prompt] | None:
    """A config's ``negative_prompts``, as one for each of ``count`` prompts and in their form."""
    if texts is None:
        return None
    negatives = [texts] * count if isinstance(texts, str) else texts
    if len(negatives) != count:
        raise OptionError("negative_prompts", f"has {len(negatives)} entries for {count} prompts")
    return as_chat(list(negatives), tokenizer, chat)


def _is_chat(prompt: Any) -> bool:
    """An input is text, messages, or the token ids of a torchtune dataset."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)

"""From a dataset's rows to what the engine encodes: messages, and the template's arguments."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from rollout.data.dataset import DatasetOptions
from rollout.data.examples import Example, Prompt, spell_columns_as
from rollout.engine.options import Options
from rollout.engine.prompts import encode, is_surely_longer
from rollout.environments.per_sample import Environments
from rollout.errors import BadInput, InputError, OptionError
from rollout.files import local_path
from rollout.models.chat import ChatSettings
from rollout.models.tokenizers import Tokenizer
from rollout.terminal import say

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


def formatted(
    examples: Sequence[Example],
    dataset: DatasetOptions,
    sampling: Options,
    tokenizer: Tokenizer,
    environments: Environments,
) -> list[Example]:
    """The rows that are short enough, each with its messages and its template's arguments."""
    spell_columns_as(examples, environments.choice_columns)
    rows = [replace(x, formatted=as_chat(x.input, tokenizer, dataset.chat)) for x in examples]
    rows = [_with_system_prompt(row, dataset.system_prompt) for row in rows]
    common = sampling.chat_template_kwargs or {}  # a row's own take precedence
    rows = [replace(row, template_kwargs=common | row.template_kwargs) for row in rows]
    rows = [_with_tools(row, environments) for row in rows]
    # An environment's replies may be messages, even if no prompt is.
    if not (environments.has_turns or any(row.is_chat for row in rows)):
        advice = "needs prompts that are messages. Set dataset.chat=true."
        if common:
            raise OptionError("chat_template_kwargs", advice)
        if any(row.template_kwargs for row in rows):
            raise InputError(f"{dataset.label}: its tools or chat_template_kwargs column {advice}")
    if (limit := dataset.max_prompt_tokens) is None:
        return rows
    kept = [row for row in rows if not _is_longer(row, limit, tokenizer, sampling)]
    prompts = f"{len(rows)} prompts of {dataset.label}"
    if not kept:
        raise InputError(f"dataset.max_prompt_tokens ({limit}) leaves out all {prompts}")
    if (left_out := len(rows) - len(kept)) > 0:
        reason = f"for having more than dataset.max_prompt_tokens={limit}"
        say(f"Left out {left_out} of the {prompts}, {reason}")
    return kept


def as_chat(prompt: Prompt, tokenizer: Tokenizer, chat: bool | str) -> Prompt:
    """With ``chat``, a text becomes a user's message."""
    if chat is True and not tokenizer.has_chat_template:
        raise InputError("the tokenizer has no chat template, so set dataset.chat=false")
    is_wanted = chat and tokenizer.has_chat_template and isinstance(prompt, str)
    return [{"role": "user", "content": prompt}] if is_wanted else prompt


def with_negatives(
    examples: list[Example], texts: Any, tokenizer: Tokenizer, chat: bool | str
) -> list[Example]:
    """``texts`` is a config's ``negative_prompts``: none, one for all, or a list of one each."""
    if texts is None:
        return examples
    texts = [texts] * len(examples) if isinstance(texts, str) else texts
    if len(texts) != len(examples):
        problem = f"has {len(texts)} entries for {len(examples)} prompts"
        raise OptionError("negative_prompts", problem)
    pairs = zip(examples, texts, strict=True)
    return [replace(row, negative=as_chat(text, tokenizer, chat)) for row, text in pairs]


def _with_system_prompt(row: Example, text: str | None) -> Example:
    if text is None:
        return row
    _require_chat(row, "dataset.system_prompt needs")
    if any(message["role"] in ("system", "developer") for message in row.input):
        return row
    return replace(row, formatted=[{"role": "system", "content": text}, *row.input])


def _with_tools(row: Example, environments: Environments) -> Example:
    if not (schemas := environments.schemas_for(row.columns, row.where)):
        return row
    _require_chat(row, "tools need")
    names, own = {x["function"]["name"] for x in schemas}, row.template_kwargs.get("tools") or ()
    others = [x for x in own if x.get("function", x).get("name") not in names]
    return replace(row, template_kwargs=row.template_kwargs | {"tools": schemas + others})


def _require_chat(row: Example, who_needs: str) -> None:
    if not row.is_chat:
        raise InputError(
            f"{row.where}: the prompt is plain text, and {who_needs} messages. Set "
            "dataset.chat=true."
        )


def _is_longer(row: Example, limit: int, tokenizer: Tokenizer, sampling: Options) -> bool:
    settings = ChatSettings(row.template_kwargs, sampling.special_tokens_as_text)
    if is_surely_longer(row.input, tokenizer, settings, limit):
        return True
    try:
        return len(encode(row.input, tokenizer, settings)) > limit
    except BadInput as error:
        error.prefix(f"{row.where}: the prompt ")
        raise

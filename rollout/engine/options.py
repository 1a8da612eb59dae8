"""The arguments of ``Engine`` and of ``generate``, each declared once.

The checks, the signatures, the docstrings and the recipes' config keys all come from here. These
checks need no model, so a recipe can run them before it loads one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rollout.engine.filters import FILTERS
from rollout.engine.grammar import compile_grammar
from rollout.errors import OptionError, OptionName, OptionTypeError
from rollout.models.chat import ChatSettings, without_nulls
from rollout.schema import Checked, checked, option

LogitsProcessor = Callable[[Sequence[Any], Tensor], Tensor]  # (rows, logits [b, v]) to logits

_REPLY_SECONDS = 600
# Arguments of ``apply_chat_template`` that would cut or pad a prompt, or change its form.
_NOT_FOR_THE_TEMPLATE = (
    "conversation", "tokenize", "padding", "truncation", "max_length", "return_tensors",
    "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
)  # fmt: skip


def _check_draft(name: str, value: Any) -> Any:
    if isinstance(value, str) and value != "lookup":
        raise OptionError(name, f'must be a model or "lookup", not {value!r}')
    if not isinstance(value, nn.Module | str):
        raise OptionTypeError(name, f'must be a model or "lookup", not {type(value).__name__}')
    return value


def _check_stop_strings(name: str, value: Any) -> list[str]:
    texts = checked(name, value, Sequence[str])
    if not all(isinstance(text, str) and text for text in texts):
        raise OptionError(name, f"must be non-empty strings in quotes: {texts!r}")
    return texts


def _check_grammar(name: str, value: Any) -> Any:
    compile_grammar(name, value)
    return value


def _check_tools(name: str, value: Any) -> list[Any]:
    return [value] if callable(value) else checked(name, value, Sequence[Any])


def check_template_kwargs(name: str, value: Any) -> Any:
    """One dict, or a list with a dict or ``None`` per prompt."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        entries = checked(name, value, Sequence[Any])
        return [_one_prompts_template_kwargs(name, each) for each in entries]
    return _one_prompts_template_kwargs(name, value)


def _one_prompts_template_kwargs(name: str, value: Any) -> dict[str, Any]:
    value = {} if value is None else value
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise OptionTypeError(
            name, f"must be a dict of the template's arguments, not {value!r:.80}"
        )
    for key in _NOT_FOR_THE_TEMPLATE:
        if key in value:
            raise OptionError(name, f"holds {key}, which is no argument of the template itself")
    return without_nulls(value)


@dataclass(kw_only=True)
class EngineOptions(Checked):
    """The arguments of ``Engine``."""

    layout: str = option(
        "auto",
        choices=("auto", "padded", "packed"),
        help="The cache's layout. auto is packed on a CPU and on CUDA, and padded elsewhere.",
    )
    max_batch_size: int | None = option(
        None,
        at_least=1,
        help="The most rows that run at once. It may be below n. The default suits the device.",
    )
    max_cache_tokens: int | None = option(
        None,
        at_least=1,
        help="The most tokens in the cache. The default takes about half of a GPU's free memory, "
        "or a quarter of what the weights leave of a CPU's.",
    )
    compile: bool = option(
        False,
        help="Compile the padded layout's decode step, and on a CPU choose that layout. The packed "
        "layout replays CUDA graphs without it.",
    )
    draft: nn.Module | str | None = option(
        None,
        check=_check_draft,
        in_config=False,
        help='For speculation: a smaller model with the same vocabulary, or "lookup" to draft from '
        "text already seen. It never changes the result.",
    )
    draft_tokens: int = option(4, at_least=1, help="The most tokens drafted for a row in one step.")
    batch_invariant: bool = option(
        False,
        help="Give a token's logprob the same bits in any batch, and in score with this option. "
        "The training recipes use it on both sides. It needs a CPU.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_invariant and self.compile:
            raise OptionError("batch_invariant", "cannot be used with ", OptionName("compile"))
        if self.batch_invariant and self.layout == "padded":
            padded = OptionName("layout"), '="padded"'
            raise OptionError("batch_invariant", "cannot be used with ", *padded)


@dataclass(kw_only=True)
class Options(Checked):
    """The arguments of ``generate``, ``stream`` and ``Session.add``."""

    max_new_tokens: int | Sequence[int] = option(
        at_least=1,
        config_key="max_generated_tokens",
        help="The most tokens in a completion. It is cut to fit the model's context. The API also "
        "takes one number per prompt.",
    )
    attention_mask: Any = option(
        None, in_config=False, help="For a padded tensor of prompts. It alone says what is padding."
    )
    chat_template_kwargs: Any = option(
        None,
        check=check_template_kwargs,
        help="A dict of arguments for the chat template, such as enable_thinking or tools. The API "
        "also takes one dict per prompt.",
    )
    special_tokens_as_text: bool | None = option(
        None,
        help="By default, a special token's name in a message stays text. With true it does so in "
        "a raw string too, and with false it becomes that token.",
    )
    min_new_tokens: int = option(
        0,
        at_least=0,
        config_key="min_generated_tokens",
        help="How many tokens are sampled before a stop token or a stop string can end a row.",
    )
    n: int = option(1, at_least=1, help="Samples per prompt.")
    temperature: float = option(
        1.0, at_least=1e-30, at_most=1e30, also=(0,), help="It divides the logits. 0 is greedy."
    )
    # Each filter also has a function in filters.py.
    top_k: int | None = option(None, at_least=1, help="Sample from this many of the best tokens.")
    top_p: float | None = option(
        None,
        above=0,
        at_most=1,
        help="Sample from the fewest best tokens whose probability reaches this.",
    )
    min_p: float | None = option(
        None,
        at_least=0,
        at_most=1,
        help="Sample from the tokens that are at least this fraction as likely as the best.",
    )
    repetition_penalty: float = option(
        1.0,
        at_least=1e-6,
        at_most=1e6,
        help="As in transformers: it divides the positive logits of the tokens so far, with the "
        "prompt's, and multiplies their negative ones.",
    )
    presence_penalty: float = option(
        0.0,
        at_least=-1e6,
        at_most=1e6,
        help="As in vLLM: it is taken off the logit of each token that the row has sampled.",
    )
    frequency_penalty: float = option(
        0.0, at_least=-1e6, at_most=1e6, help="The same, for each time that it was sampled."
    )
    json_schema: Any = option(
        None,
        check=_check_grammar,
        help="Each turn is JSON that follows this schema: a dict, JSON text or a pydantic model.",
    )
    regex: str | None = option(
        None, check=_check_grammar, help="Each turn's whole text matches this regular expression."
    )
    stop_tokens: Sequence[int] | None = option(
        None,
        at_least=0,
        config_key="stop_token_ids",
        help="Ids that end a row, and belong to it. The default is the end ids of the model and "
        "of any tokenizer, and the chat template's end of turn.",
    )
    stop_strings: Sequence[str] | None = option(
        None, check=_check_stop_strings, help="Texts that end a row, also across tokens."
    )
    include_stop_string: bool = option(False, help="Keep the stop string in the row's text.")
    pad_id: int | None = option(
        None,
        at_least=-(2**63),
        at_most=2**63 - 1,
        in_config=False,
        help="The filler in the result: by default the tokenizer's, or 0.",
    )
    seed: int | Sequence[int] | None = option(
        None,
        in_config=False,
        help="One number per prompt, or one number s, which gives prompt i the seed s * 2**32 + i. "
        "By default it is drawn from torch's global generator and mixed with the process's rank.",
    )
    logits_processors: Sequence[LogitsProcessor] | None = option(
        None,
        in_config=False,
        help="Pure callables (rows, logits) -> logits, or transformers' LogitsProcessors. They run "
        "before temperature.",
    )
    guidance_scale: float = option(
        1.0,
        at_least=-1e6,
        at_most=1e6,
        help="Sample from negative + guidance_scale * (prompt - negative), in log-probabilities.",
    )
    negative_prompts: Any = option(
        None,
        in_config=False,
        help="For guidance, one per prompt. Each defaults to its prompt's last token.",
    )
    environment: Callable[[Any], Any] | None = option(
        None,
        in_config=False,
        help="It gets a Turn whenever a row stops, on a thread or as a coroutine. It returns None "
        "to end the row, or a reply: token ids, a string or chat messages.",
    )
    tools: Any = option(
        None,
        check=_check_tools,
        in_config=False,
        help="Python functions or JSON schemas. Both reach the chat template, and the functions "
        "are called when the policy asks.",
    )
    tool_parser: Callable[[str], Any] | None = option(
        None,
        in_config=False,
        help="From a turn's text to a list of dicts with a name and arguments. By default, calls "
        "are read in the chat template's format.",
    )
    max_tool_result_chars: int = option(
        8000, at_least=1, help="A tool's result is cut after so many characters, and says so."
    )
    max_turns: int | None = option(
        None, at_least=1, help="The most turns of the policy. A reply to the last one is dropped."
    )
    environment_timeout: float | None = option(
        None,
        above=0,
        also=(math.inf,),
        help="Seconds to wait for one reply, after which that row ends in an error. By "
        f"default, {_REPLY_SECONDS}.",
    )
    top_logprobs: int = option(
        0,
        at_least=0,
        help="Also keep so many of the likeliest tokens at each position, with their logprobs.",
    )
    keep_sampling_mask: bool = option(
        False,
        in_config=False,
        help="Also keep which tokens could be sampled at each position, for score(replay=True).",
    )
    keep_routing: bool = option(
        False,
        in_config=False,
        help="Also keep the experts that each token was sent to, for score(replay=True).",
    )
    return_logits: bool = option(
        False, in_config=False, help="Also keep the model's raw [b, r, v] logits."
    )
    progress: bool = option(False, in_config=False, check=lambda _, x: bool(x), help="Show a bar.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.max_new_tokens, int) and self.min_new_tokens > self.max_new_tokens:
            raise OptionError(
                "min_new_tokens",
                f"({self.min_new_tokens}) is above ",
                OptionName("max_new_tokens"),
                f" ({self.max_new_tokens})",
            )
        if self.json_schema is not None and self.regex is not None:
            raise OptionError("json_schema", "cannot be used with ", OptionName("regex"))
        if self.grammar_name and self.min_new_tokens:
            problem = ", as a text that is complete can only stop"
            raise OptionError(
                self.grammar_name, "cannot be used with ", OptionName("min_new_tokens"), problem
            )

    @property
    def grammar_name(self) -> str | None:
        """The option that constrains the text, if any does."""
        return next((x for x in ("json_schema", "regex") if getattr(self, x) is not None), None)

    @property
    def has_tool_schemas(self) -> bool:
        kwargs = self.chat_template_kwargs
        return any("tools" in x for x in (kwargs if isinstance(kwargs, list) else [kwargs or {}]))

    @property
    def reply_seconds(self) -> float:
        return self.environment_timeout or _REPLY_SECONDS

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale != 1

    @property
    def filters(self) -> tuple[tuple[Callable[[Tensor, Any], Tensor], Any], ...]:
        """The function and the value of each filter that is on."""
        values = ((each, getattr(self, name)) for name, each in FILTERS.items())
        return tuple((each.apply, value) for each, value in values if value not in (None, each.off))

    @property
    def narrows_by_scores(self) -> bool:
        """Whether which tokens are left to sample shows only in a step's final scores."""
        return bool(
            self.filters or self.grammar_name or self.logits_processors or not self.temperature
        )

    @property
    def reweighs(self) -> bool:
        """Whether sampling changes the odds among the tokens that are left, as no mask does."""
        has_penalty = (
            self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        )
        return bool(has_penalty or self.logits_processors or self.is_guided)

    def chat_settings(self, prompt_index: int) -> ChatSettings:
        kwargs = self.chat_template_kwargs
        own_kwargs = kwargs[prompt_index] if isinstance(kwargs, list) else kwargs
        return ChatSettings(own_kwargs or {}, self.special_tokens_as_text)

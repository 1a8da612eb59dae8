"""Checks a call's prompts and options against the model and the budget, before anything runs."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout.engine.budget import LIKELY_LENGTH, Budget, LogitsLimit, MemoryLimit
from rollout.engine.grammar import Grammar
from rollout.engine.noise import prompt_seeds
from rollout.engine.options import Options
from rollout.engine.prompts import PromptEncoder, Prompts, TokenIds, require_one_per_prompt
from rollout.engine.request import Request, cache_for_row
from rollout.engine.row import RowSettings
from rollout.engine.sampling import sampling_settings
from rollout.engine.sampling_mask import MaskMaker
from rollout.engine.snapshot import Form
from rollout.engine.stopping import resolve_stop_tokens
from rollout.environments.toolbox import Toolbox, schemas_of
from rollout.errors import OptionError, OptionName, PromptError
from rollout.models.parsing import TurnParser
from rollout.models.shadow import Shadow
from rollout.models.tokenizers import Tokenizer
from rollout.result import FOR_REPLAY

_RESULT_ADVICE = (
    "Lower n or ",
    OptionName("max_new_tokens"),
    ", pass fewer prompts, or use stream.",
)


class RequestChecker:
    """Turns prompts and options into a ``Request``, or raises an error that names the fault."""

    def __init__(
        self,
        model: Shadow,
        tokenizer: Tokenizer | None,
        budget: Budget,
        layout: str,
        is_compiled: bool,
    ) -> None:
        self._vocab_size, self._context = model.vocab_size, model.context
        self._vocabulary = model.vocabulary
        self.tokenizer, self._first_tokenizer = tokenizer, tokenizer
        self._model_end_ids, self._model_pad_ids = model.end_ids, model.pad_ids
        self._budget, self._layout = budget, layout
        self._memory = MemoryLimit(model)
        self.has_experts = model.has_experts
        # Why ``keep_routing`` is refused, if it is.
        self.routing_problem = _routing_problem(model, is_compiled and layout == "padded")

    def check(self, prompts: Prompts, options: Options) -> Request:
        tokenizer = self._tokenizer_for(options)
        options = _with_tools(options, tokenizer, prompts)
        if options.top_logprobs > self._vocab_size:
            raise OptionError("top_logprobs", f"is above the model's {self._vocab_size} tokens")
        if options.keep_routing and self.routing_problem:
            raise OptionError("keep_routing", f"cannot be used, as {self.routing_problem}")
        stop_tokens = resolve_stop_tokens(options, tokenizer, self._model_end_ids, self._vocab_size)
        encoder = self.encoder(options)
        ids = encoder.encode_prompts(prompts)
        if len(ids) * options.n > sys.maxsize:
            raise OptionError("n", f"is too large: a call has at most {sys.maxsize:,} rows")
        negatives = self._negatives(encoder, ids, options)
        max_new_tokens = self._fit_new_tokens(ids, negatives, options.max_new_tokens)
        seeds = prompt_seeds(options.seed, len(ids))
        require_one_per_prompt("seed", seeds, len(ids))
        default_pad_id = (tokenizer.pad_id if tokenizer else None) or 0
        grammar = make_mask = None
        if name := options.grammar_name:
            value = getattr(options, name)
            grammar = Grammar(name, value, tokenizer, self._vocab_size, stop_tokens)
        if options.keep_sampling_mask:
            banned = self.never_sampled(), stop_tokens
            make_mask = MaskMaker(options, self._vocab_size, *banned, grammar)
        sampling = sampling_settings(options, stop_tokens, grammar)
        form = Form(
            layout=sampling.layout,
            temperature=sampling.logprob_temperature,
            pad_id=default_pad_id if options.pad_id is None else options.pad_id,
            has_text=tokenizer is not None,
            logits=self._vocab_size if options.return_logits else 0,
            for_replay=tuple(name for name in FOR_REPLAY if getattr(options, f"keep_{name}")),
        )
        settings = RowSettings(options, sampling, tokenizer, form, None, make_mask)
        request = Request(ids, negatives, max_new_tokens, seeds, settings, range(len(ids)))
        self._require_step_fits(request)
        if not options.return_logits:
            return request
        length, can_stop = _expected_length(request), _can_stop(request)
        limit = LogitsLimit(self._memory, len(request), length, can_stop=can_stop)
        return replace(request, settings=replace(settings, logits_limit=limit))

    def encoder(self, options: Options) -> PromptEncoder:
        return PromptEncoder(
            self.tokenizer, self._vocabulary, self._context, options, self._model_pad_ids
        )

    def never_sampled(self) -> Sequence[int]:
        """The model's ids that the tokenizer lacks, and its placeholders."""
        tokenizer, size = self._first_tokenizer, self._vocab_size
        undecodable = tokenizer.undecodable_ids(size) if tokenizer else ()
        return sorted({*undecodable, *(x for x in self._vocabulary.placeholder_ids if x < size)})

    def require_result_fits(
        self, request: Request, rows: int, advice: Sequence[str] = _RESULT_ADVICE
    ) -> None:
        """Refuse to keep so many rows like those of ``request``, if memory cannot hold them."""
        longest_prompt = max(map(len, request.prompts), default=0)
        self._memory.require_result(rows, longest_prompt, _expected_length(request), advice)

    def _tokenizer_for(self, options: Options) -> Tokenizer | None:
        """The tokenizer, or a private copy once a request has an environment or tools.

        Those run on threads, where they may use the user's tokenizer and change its settings.
        """
        has_threads = options.environment is not None or options.tools
        if self.tokenizer and has_threads and self.tokenizer is self._first_tokenizer:
            self.tokenizer = self.tokenizer.private_copy()
        return self.tokenizer

    def _negatives(
        self, encoder: PromptEncoder, prompts: list[TokenIds], options: Options
    ) -> list[TokenIds] | None:
        """The negative prompts, if there is guidance. Any that are given are always checked."""
        if options.negative_prompts is None:
            return [prompt[-1:] for prompt in prompts] if options.is_guided else None
        negatives = encoder.encode_negatives(options.negative_prompts, len(prompts))
        return negatives if options.is_guided else None

    def _fit_new_tokens(
        self,
        prompts: list[TokenIds],
        negatives: list[TokenIds] | None,
        wanted: int | Sequence[int],
    ) -> list[int]:
        """Each prompt's ``max_new_tokens``, cut to fit the model's context.

        A row that does not fit the cache is refused and not cut, so no budget changes a result.
        """
        wanted = [wanted] * len(prompts) if isinstance(wanted, int) else wanted
        require_one_per_prompt("max_new_tokens", wanted, len(prompts))
        limits, cache_tokens = [], self._budget.cache_tokens
        for index, prompt in enumerate(prompts):
            lengths = [len(prompt)] if negatives is None else [len(prompt), len(negatives[index])]
            new = min(wanted[index], self._context - max(lengths))
            if (needed := cache_for_row(lengths, new)) > cache_tokens:
                twice = "" if negatives is None else ", twice over for guidance"
                raise PromptError(
                    index,
                    f"needs {needed} tokens of cache for its {max(lengths)} tokens and {new} new "
                    f"ones{twice}, and ",
                    OptionName("max_cache_tokens"),
                    f" is {cache_tokens}. Raise that, or ask for fewer new tokens.",
                )
            limits.append(new)
        return limits

    def _require_step_fits(self, request: Request) -> None:
        """Refuse limits of the user's that let a step outgrow the memory. The defaults never do."""
        rows = self._budget.rows_with(request.branches_per_row)
        length = _expected_length(request)
        if self._layout == "packed":
            # Rows may share their prompts, so only the completions are sure to take memory.
            completions = (min(limit, length) for limit in request.max_new_tokens)
            tokens = request.largest_sum(completions, rows)
        else:
            tokens = request.max_cached(rows, length)
        self._memory.require_step(min(rows, len(request)), min(tokens, self._budget.cache_tokens))


def _can_stop(request: Request) -> bool:
    return bool(request.settings.sampling.stop_tokens or request.settings.options.stop_strings)


def _expected_length(request: Request) -> int:
    """The length of the longest completion, as far as judging memory goes."""
    limit = max(request.max_new_tokens, default=0)
    if not _can_stop(request):
        return limit
    return min(limit, max(LIKELY_LENGTH, request.settings.options.min_new_tokens))


def _with_tools(options: Options, tokenizer: Tokenizer | None, prompts: Any) -> Options:
    """Options in which the tools' schemas reach the template, and an environment calls them."""
    tools, environment = options.tools or [], options.environment
    has_functions = any(map(callable, tools))
    if options.tool_parser is not None and not has_functions:
        raise OptionError("tool_parser", "has no effect with no function in ", OptionName("tools"))
    if not tools:
        return options
    if tokenizer is None or not tokenizer.has_chat_template:
        raise OptionError("tools", "needs tokenizer=, with a chat template")
    if options.has_tool_schemas:
        raise OptionError("tools", "is also in ", OptionName("chat_template_kwargs"), ". Keep one.")
    if isinstance(prompts, list | tuple) and any(isinstance(x, str) for x in prompts):
        raise OptionError("tools", "needs prompts that are lists of messages, and not text")
    schemas = {"tools": schemas_of(tools)}
    if has_functions:
        parser = TurnParser(tokenizer, reads_calls=True, tool_parser=options.tool_parser)
        environment = Toolbox(tools, parser, options.max_tool_result_chars).environment(environment)
    kwargs = options.chat_template_kwargs or {}
    kwargs = [x | schemas for x in kwargs] if isinstance(kwargs, list) else kwargs | schemas
    return replace(
        options, chat_template_kwargs=kwargs, environment=environment, tools=None, tool_parser=None
    )


def _routing_problem(model: Shadow, is_compiled: bool) -> str | None:
    if not model.has_experts:
        return f"this {model.name} has no experts"
    if model.general_reason:
        return f"this {model.name} takes the general path ({model.general_reason})"
    if not model.has_routers:
        return f"the routers of this {model.name} are of no kind that we know"
    return "the decode step is compiled" if is_compiled else None

"""Our engine as a model of lm-evaluation-harness."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import nn
from tqdm import tqdm
from transformers import (
    NoRepeatNGramLogitsProcessor,
    SequenceBiasLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from rollout.api import Engine
from rollout.engine.filters import FILTERS
from rollout.engine.options import EngineOptions, Options
from rollout.errors import InputError
from rollout.files import local_path
from rollout.models import make_shadow
from rollout.models.tokenizers import wrap_tokenizer
from rollout.scoring.likelihood import Pair, likelihoods

_SAME_NAMES = (*FILTERS, "min_new_tokens", "repetition_penalty")  # in the harness and here
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "top_k": 0, "no_repeat_ngram_size": 0}
_NEUTRAL |= {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "min_length": 0}
_PROCESSORS = {
    "no_repeat_ngram_size": NoRepeatNGramLogitsProcessor,
    "suppress_tokens": SuppressTokensLogitsProcessor,
    "sequence_bias": SequenceBiasLogitsProcessor,
}
# What a model's generation config may set that changes an answer, and that a task does not replace.
_FOR_SAMPLING = (*FILTERS, "typical_p", "epsilon_cutoff", "eta_cutoff")
_ALWAYS = (
    *_PROCESSORS, "min_new_tokens", "repetition_penalty", "num_beams", "min_length",
    "bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id",
    "exponential_decay_length_penalty",
)  # fmt: skip


def find_tasks(
    names: list[str],
    include_path: str | None,
    gen_kwargs: dict[str, Any],
    *,
    allow_unsafe_code: bool,
    is_guided: bool,
) -> Any:
    """The harness's manager of these tasks.

    Each task is tried with its data, so that a bad one does not wait for the model to load.
    """
    paths = [str(local_path(each)) for each in ("rollout://tasks", include_path) if each]
    manager = TaskManager(include_path=paths, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):  # the harness's own take seconds to index
        manager = TaskManager(include_path=paths)
    any_generates = False
    for name in names:
        if name not in manager.all_tasks:
            nearest = get_close_matches(name, manager.all_tasks, n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise InputError(f"tasks: there is no task {name}.{hint}")
        try:
            for task in manager.load([name])["tasks"].values():
                if task.get_config("unsafe_code") and not allow_unsafe_code:
                    raise InputError(
                        "it runs the model's code, so set confirm_run_unsafe_code=true"
                    )
                if task.get_config("output_type") == "generate_until":
                    any_generates = True
                    engine_arguments(task.get_config("generation_kwargs") | gen_kwargs)
        except Exception as error:  # from the task's own code, its data or the network
            raise InputError(f"tasks: {name}: {error}") from error
    if is_guided and not any_generates:
        raise InputError("guidance_scale applies to generation, and none of the tasks generates")
    return manager


def engine_arguments(gen_kwargs: dict[str, Any], model_config: Any = None) -> dict[str, Any]:
    """Our arguments for a task's ``generation_kwargs``, read as the harness's ``hf`` model does.

    There, the model's generation config gives whatever the task leaves out.
    """
    given = dict(normalize_gen_kwargs(gen_kwargs))
    temperature, samples = given.pop("temperature", 1.0), given.pop("do_sample")
    arguments: dict[str, Any] = {
        "max_new_tokens": given.pop("max_gen_toks"),
        "stop_strings": [text for text in given.pop("until") if text],
        "temperature": float(temperature) if samples else 0.0,
    }
    keys = (*_ALWAYS, *_FOR_SAMPLING) if samples else _ALWAYS
    from_model = {key: getattr(model_config, key, None) for key in keys if key not in given}
    for key, value in (from_model | given).items():
        if value in (None, [], _NEUTRAL.get(key)):
            continue
        if key in _PROCESSORS:
            arguments.setdefault("logits_processors", []).append(_PROCESSORS[key](value))
        elif key in _SAME_NAMES:
            arguments[key] = value
        else:
            advice = f". It is the model's own. To drop it, set gen_kwargs.{key}=null"
            problem = f"the generation argument {key}={value!r} is not supported"
            raise InputError(problem + (advice if key in from_model else ""))
    Options(**arguments)
    return arguments


class RolloutLM(TemplateLM):
    """Answers the harness's requests. ``options_for_all`` go to each call of ``generate``."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        options: EngineOptions,
        *,
        max_length: int | None,
        seed: int,
        negative_prompt: Any = None,
        **options_for_all: Any,
    ) -> None:
        super().__init__()
        self.model, self.tokenizer, self._wrapped = model, tokenizer, wrap_tokenizer(tokenizer)
        self._engine = Engine(model, tokenizer=tokenizer, **vars(options))
        self._batch_invariant, self._seed = options.batch_invariant, seed
        self._negative_prompt, self._options_for_all = negative_prompt, options_for_all
        context = make_shadow(model).context
        self.max_length = min(max_length or context, context)

    @property
    def eot_token_id(self) -> int:
        return self._wrapped.end_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._wrapped.bos_id is None else self._wrapped.bos_id

    @property
    def tokenizer_name(self) -> str:
        return str(getattr(self.tokenizer, "name_or_path", "")).replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except Exception as error:  # a chat template raises whatever its author chose
            raise InputError(f"apply_chat_template: the template failed: {error}") from error

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids = self._wrapped.encode(string)
        return ids[len(self._wrapped.start_ids) :] if add_special_tokens is False else ids

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Requests with the same arguments go to the engine in one call."""
        groups: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(index)
        texts: dict[int, str] = {}
        for indices in groups.values():
            model_config = getattr(self.model, "generation_config", None)
            arguments = engine_arguments(requests[indices[0]].args[1], model_config)
            longest_prompt = self.max_length - arguments["max_new_tokens"]
            if longest_prompt < 1:
                raise InputError(
                    f"max_gen_toks ({arguments['max_new_tokens']}) leaves a prompt no room in "
                    f"{self.max_length} tokens, the model's context or max_seq_length"
                )
            contexts = (self.tok_encode(requests[index].args[0]) for index in indices)
            if self._negative_prompt is not None:
                arguments["negative_prompts"] = [self._negative_prompt] * len(indices)
            out = self._engine.generate(
                [ids[-longest_prompt:] or [self.prefix_token_id] for ids in contexts],
                seed=[self._seed * 2**32 + index for index in indices],
                progress=not disable_tqdm,
                **self._options_for_all,
                **arguments,
            )
            texts |= zip(indices, out.texts or (), strict=True)
        return [texts[index] for index in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        results = self._loglikelihood_tokens(windows, disable_tqdm=disable_tqdm)
        for index, (logprob, _) in zip(owners, results, strict=True):
            totals[index] += logprob
        return totals

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [self._cut(context, continuation) for _, context, continuation in requests]
        results = [(0.0, True)] * len(pairs)
        found = likelihoods(self.model, pairs, batch_invariant=self._batch_invariant)
        for index, logprob, is_greedy in tqdm(found, total=len(pairs), disable=disable_tqdm):
            results[index] = logprob, is_greedy
        return results

    def _cut(self, context: list[int], continuation: list[int]) -> Pair:
        """Cut the context's start so that the pair fits. The model never reads the last token."""
        longest_context = self.max_length + 1 - max(len(continuation), 1)
        if longest_context < 1:
            raise InputError(
                f"a continuation of {len(continuation)} tokens does not fit in {self.max_length}, "
                "the model's context or max_seq_length"
            )
        return context[-longest_context:] or [self.prefix_token_id], continuation

"""Our engine as a model of lm-evaluation-harness."""

from collections.abc import Callable, Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import nn
from tqdm import tqdm

from rollout.engine.api import Engine
from rollout.engine.options import EngineOptions, Options
from rollout.models import adapt
from rollout.models.tokenizers import adapt_tokenizer
from rollout.train.likelihood import Pair, likelihoods

_SAME_NAMES = ("top_k", "top_p", "min_p", "min_new_tokens")
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "top_k": 0}


def engine_arguments(gen_kwargs: dict[str, Any]) -> dict[str, Any]:
    """A task's ``generation_kwargs``, as the harness's ``hf`` model understands them."""
    given = dict(normalize_gen_kwargs(gen_kwargs))
    temperature, samples = given.pop("temperature", 1.0), given.pop("do_sample")
    arguments = {
        "max_new_tokens": given.pop("max_gen_toks"),
        "stop_strings": [text for text in given.pop("until") if text],
        "temperature": float(temperature) if samples else 0.0,
    }
    for key, value in given.items():
        if value is None or value == _NEUTRAL.get(key):
            continue
        if key not in _SAME_NAMES:
            raise ValueError(f"the generation argument {key}={value!r} is not supported")
        arguments[key] = value
    Options(**arguments)
    return arguments


class RolloutLM(TemplateLM):
    """``shared(count)`` gives the arguments for so many prompts that no task sets."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        options: EngineOptions,
        shared: Callable[[int], dict[str, Any]],
        *,
        max_length: int | None,
        seed: int,
    ) -> None:
        super().__init__()
        self.model, self.tokenizer, self._codec = model, tokenizer, adapt_tokenizer(tokenizer)
        self._engine = Engine(model, tokenizer=tokenizer, **vars(options))
        self._shared, self._seed = shared, seed
        context = adapt(model).context
        self.max_length = min(max_length or context, context)

    @property
    def eot_token_id(self) -> int:
        return self._codec.end_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._codec.bos_id is None else self._codec.bos_id

    @property
    def tokenizer_name(self) -> str:
        return str(getattr(self.tokenizer, "name_or_path", "")).replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids = self._codec.encode(string)
        return ids[len(self._codec.start) :] if add_special_tokens is False else ids

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Requests with the same arguments go to the engine in one call."""
        groups: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(index)
        texts: dict[int, str] = {}
        for indices in groups.values():
            arguments = engine_arguments(requests[indices[0]].args[1])
            if (room := self.max_length - arguments["max_new_tokens"]) < 1:
                raise ValueError(
                    f"max_gen_toks ({arguments['max_new_tokens']}) leaves a prompt no room in "
                    f"{self.max_length} tokens, the model's context or max_seq_length"
                )
            contexts = (self.tok_encode(requests[index].args[0]) for index in indices)
            out = self._engine.generate(
                [ids[-room:] or [self.prefix_token_id] for ids in contexts],
                seed=[self._seed * 2**32 + index for index in indices],
                progress=not disable_tqdm,
                **arguments,
                **self._shared(len(indices)),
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
        found = likelihoods(self.model, pairs)
        for index, logprob, is_greedy in tqdm(found, total=len(pairs), disable=disable_tqdm):
            results[index] = logprob, is_greedy
        return results

    def _cut(self, context: list[int], continuation: list[int]) -> Pair:
        """The context loses its start. The last token is never fed, so it takes no room."""
        if (room := self.max_length + 1 - max(len(continuation), 1)) < 1:
            raise ValueError(
                f"a continuation of {len(continuation)} tokens does not fit in {self.max_length}, "
                "the model's context or max_seq_length"
            )
        return context[-room:] or [self.prefix_token_id], continuation

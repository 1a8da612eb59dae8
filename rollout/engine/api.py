"""``Engine`` and ``generate``: the public way into the loop."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from torch import Tensor, nn

from rollout.engine.events import Event, events
from rollout.engine.loop import Call
from rollout.engine.options import EngineOptions, LogitsProcessor, Options
from rollout.engine.prompts import Prompts
from rollout.engine.runner import Modes
from rollout.engine.turns import Turn
from rollout.models import adapt
from rollout.models.tokenizers import Tokenizer, adapt_tokenizer
from rollout.result import Rollouts


class Engine:
    """Generates from ``model`` as it is at each call, and leaves it as it was found.

    Args:
        model: A torchtune ``TransformerDecoder`` or a transformers causal LM, as the trainer holds
            it: compiled, in DDP, checkpointed, with adapters or in train mode. If FSDP2 has
            sharded it, each call gathers its weights once, so every rank must make the call.
        tokenizer: From either library. Text prompts, ``stop_strings`` and ``texts`` need it, and
            ids that it cannot decode are never sampled.
        layout: ``"packed"``, ``"padded"``, or ``"auto"``: packed on a CPU and padded elsewhere.
        max_batch_size: The most sequences held at once. It may be below ``n``.
        max_cache_tokens: The most cached tokens held at once. Both limits default to what the
            device's total memory and the model's size allow.
        compile: Compile the decode step, which a GPU replays as a CUDA graph. With
            ``layout="packed"``, it needs CUDA and attends with a Triton kernel.
        draft: For speculation: a smaller model with the same vocabulary, or ``"lookup"`` to draft
            from a row's own text and its prompt's other samples. It never changes the result.
        draft_tokens: The most tokens drafted for a row in one step.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        tokenizer: Any = None,
        layout: str = "auto",
        max_batch_size: int | None = None,
        max_cache_tokens: int | None = None,
        compile: bool = False,
        draft: nn.Module | str | None = None,
        draft_tokens: int = 4,
    ) -> None:
        self._options = EngineOptions(
            layout, max_batch_size, max_cache_tokens, compile, draft, draft_tokens
        )
        self._model, self._tokenizer = model, tokenizer
        # Each call adapts both as they are then. This refuses them before the first training step.
        Modes(model, adapt(model), self._options)
        self._adapt_tokenizer()

    def generate(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int | Sequence[int],
        attention_mask: Tensor | None = None,
        min_new_tokens: int = 0,
        n: int = 1,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        stop_tokens: Sequence[int] | None = None,
        stop_strings: Sequence[str] | None = None,
        pad_id: int | None = None,
        seed: int | Sequence[int] | None = None,
        logits_processors: Sequence[LogitsProcessor] | None = None,
        guidance_scale: float = 1.0,
        negative_prompts: Prompts | None = None,
        environment: Callable[[Turn], Any] | None = None,
        max_turns: int | None = None,
        environment_timeout: float | None = None,
        return_logits: bool = False,
        progress: bool = False,
    ) -> Rollouts:
        """Sample ``n`` completions of each prompt.

        Args:
            prompts: A list of token-id lists, 1-D tensors, strings or chat message lists, or one
                ``[b, s]`` tensor.
            max_new_tokens: One number, or one a prompt. It is cut to fit the model's context.
            attention_mask: ``[b, s]``, for a padded tensor. It alone says what is padding.
            min_new_tokens: So many tokens are sampled before a stop token or string can end a row.
            n: Samples a prompt. Row ``i * n + j`` is sample ``j`` of prompt ``i``.
            temperature: 0 is greedy.
            top_k: With ``top_p`` and ``min_p``, filters that follow temperature, in this order.
            stop_tokens: Defaults to the tokenizer's end ids. The one that ends a row belongs to it.
            stop_strings: Matched in the sampled text, also across tokens.
            pad_id: Filler in the result. Defaults to the tokenizer's, else 0.
            seed: One number, or one a prompt; ``s`` stands for ``s * 2**32 + i``. By default it is
                drawn from torch's global generator and mixed with the process's rank.
            logits_processors: Pure callables ``(rows, logits) -> logits``, run before temperature.
            guidance_scale: Sample from ``negative + guidance_scale * (prompt - negative)``, in
                log-probabilities. ``logprobs`` stays the unguided policy's.
            negative_prompts: One a prompt. Each defaults to its prompt's last token.
            environment: Gets a ``Turn`` whenever a row stops, on a thread or as a coroutine. It
                returns ``None`` to end the row, or a reply: token ids, a string or chat messages.
                Replies count toward ``max_new_tokens``, and are false in ``response_mask``.
            max_turns: The most turns of the policy. A reply to the last is dropped.
            environment_timeout: Seconds for one reply, after which that row ends in an error.
            return_logits: Also keep the model's raw ``[b, r, v]`` logits.
            progress: Show a progress bar.
        """
        options = Options(
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            n=n,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            stop_tokens=stop_tokens,
            stop_strings=stop_strings,
            pad_id=pad_id,
            seed=seed,
            logits_processors=logits_processors,
            guidance_scale=guidance_scale,
            negative_prompts=negative_prompts,
            environment=environment,
            max_turns=max_turns,
            environment_timeout=environment_timeout,
            return_logits=return_logits,
        )
        call = self._call(prompts, attention_mask, options)
        advice = "Lower n or max_new_tokens, pass fewer prompts, or use stream."
        call.memory.require_result(len(call.request), advice)
        if return_logits:
            call.memory.require_logits()
        with closing(call.watched(call.steps(), progress=progress)) as steps:
            return call.collect([row for rows in steps for row in rows if row.finish_reason])

    def stream(
        self,
        prompts: Prompts,
        *,
        attention_mask: Tensor | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Generator[Event, None, None]:
        """``generate``, as one event for each token as it is sampled. Rows are interleaved.

        An event has ``index`` (the row), ``token``, ``logprob``, ``text`` and ``finish_reason``.
        The arguments are checked now. Weights must not change until the stream ends or is dropped.
        """
        checked = Options(**options)
        if checked.return_logits:
            raise ValueError("return_logits needs generate, as a stream's events hold no logits")
        return events(self._call(prompts, attention_mask, checked), progress=progress)

    def _call(self, prompts: Prompts, attention_mask: Tensor | None, options: Options) -> Call:
        tokenizer = self._adapt_tokenizer()
        return Call(self._model, tokenizer, self._options, prompts, attention_mask, options)

    def _adapt_tokenizer(self) -> Tokenizer | None:
        return None if self._tokenizer is None else adapt_tokenizer(self._tokenizer)


def generate(
    model: nn.Module,
    prompts: Prompts,
    *,
    tokenizer: Any = None,
    layout: str = "auto",
    max_batch_size: int | None = None,
    max_cache_tokens: int | None = None,
    compile: bool = False,
    draft: nn.Module | str | None = None,
    draft_tokens: int = 4,
    **options: Any,
) -> Rollouts:
    """``Engine(model, ...).generate(prompts, ...)`` in one call, with the arguments of both."""
    engine = Engine(
        model,
        tokenizer=tokenizer,
        layout=layout,
        max_batch_size=max_batch_size,
        max_cache_tokens=max_cache_tokens,
        compile=compile,
        draft=draft,
        draft_tokens=draft_tokens,
    )
    return engine.generate(prompts, **options)

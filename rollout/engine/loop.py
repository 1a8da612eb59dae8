"""The decode loop: schedule, forward, sample, record."""

import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor, nn
from tqdm import tqdm

from rollout.engine.budget import Budget, plan_budget
from rollout.engine.memory import Memory
from rollout.engine.options import EngineOptions, Options
from rollout.engine.prompts import Encoder, PromptError, Prompts
from rollout.engine.request import Request
from rollout.engine.row import Row
from rollout.engine.runner import Modes
from rollout.engine.sampling import Sample, Sampler
from rollout.engine.scheduler import Pick, Scheduler
from rollout.engine.stopping import Stopper
from rollout.engine.turns import Turns
from rollout.kernels import to_device
from rollout.models import adapt
from rollout.models.tokenizers import Tokenizer
from rollout.result import Rollouts, Stats, collect

Steps = Generator[list[Row], None, None]


class Call:
    """All the state of one call. Making it checks the input; ``steps`` does the work."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer | None,
        engine: EngineOptions,
        prompts: Prompts,
        attention_mask: Tensor | None,
        options: Options,
    ) -> None:
        self._started = time.perf_counter()
        if tokenizer is not None and options.environment is not None:
            tokenizer = tokenizer.private()
        self.tokenizer, self.options, self.stats = tokenizer, options, Stats()
        self.model = adapt(model)
        self.modes = Modes(model, self.model, engine)
        vocab_size, device = self.model.vocab_size, self.model.device
        self.budget = self._agree(plan_budget(self.model, engine, 1 + options.is_guided))
        self.stopper = Stopper(options, tokenizer, vocab_size)
        self.turns = Turns(options, tokenizer, vocab_size)
        banned = sorted(set(range(vocab_size)) - tokenizer.ids()) if tokenizer else []
        self.sampler = Sampler(options, self.stopper.tokens, banned, device)
        default_pad_id = (tokenizer.pad_id if tokenizer else None) or 0
        self.pad_id = default_pad_id if options.pad_id is None else options.pad_id
        encoder = Encoder(tokenizer, vocab_size, self.model.context, options.pad_id)
        ids = encoder.prompts(prompts, attention_mask)
        negatives = encoder.negatives(options.negative_prompts)
        self.request = Request(ids, negatives, options, self.model.context, self.budget)
        can_stop = bool(self.stopper.tokens or self.stopper.strings)
        self.memory = Memory(self.model, self.request, options.min_new_tokens, can_stop=can_stop)
        self.memory.require_step(self.budget, self.modes.layout)

    def steps(self, prompts: Sequence[int] | None = None) -> Steps:
        """Run the loop on these prompts, or all. Each step yields the rows that it changed."""
        with ExitStack() as stack:  # a traceback keeps this frame, and must not keep its memory
            stack.callback(self.turns.close)
            self.modes.ready_weights(self.request, self.budget, stack)
            everything = range(len(self.request.prompts))
            yield from self._run(everything if prompts is None else prompts, self.budget)

    def _run(self, prompts: Sequence[int], budget: Budget) -> Steps:
        with ExitStack() as stack:
            cache, forward, drafter = self.modes.start(self.request, budget, self.sampler, stack)
            scheduler = Scheduler(self.request.rows(prompts), cache, drafter, budget, self.stats)
            while (step := scheduler.schedule()).spans or self.turns:
                if step.spans:
                    with torch.no_grad():
                        self._advance(step.picks, forward(cache.prepare(step.spans)))
                answered = self.turns.answered(wait=not step.spans)
                scheduler.resume(answered)
                self.stats.seconds = time.perf_counter() - self._started
                yield list(dict.fromkeys([*(pick.row for pick in step.picks), *answered]))

    def _advance(self, picks: list[Pick], logits: Tensor) -> None:
        while picks:  # one round, and another for the rows whose draft was right
            picks = self._record(picks, self._sample(picks, logits))

    def watched(self, steps: Steps, *, progress: bool, done: int = 0) -> Steps:
        """``steps``, perhaps under a progress bar that starts with so many rows ``done``."""
        bar = tqdm(
            total=len(self.request),
            initial=done,
            unit="row",
            miniters=0,  # so that the token count moves while no row ends
            disable=not progress,
        )
        with bar, closing(steps):
            for rows in steps:
                rate = self.stats.generated / self.stats.seconds
                bar.set_postfix_str(f"{self.stats.generated} tokens, {rate:.0f}/s", refresh=False)
                bar.update(sum(row.finish_reason is not None for row in rows))
                yield rows

    def collect(self, rows: list[Row]) -> Rollouts:
        """The finished rows as one result."""
        with torch.inference_mode(False):  # the trainer's backward must accept these tensors
            result = collect(
                sorted(rows, key=lambda row: row.index),
                pad_id=self.pad_id,
                temperature=self.sampler.temperature,
                stats=self.stats,
                has_texts=self.tokenizer is not None,
                logits_width=self.model.vocab_size if self.options.return_logits else None,
                device=self.model.device,
            )
        self.stats.seconds = time.perf_counter() - self._started
        return result

    def _agree(self, budget: Budget) -> Budget:
        """The budget, as all the processes that run this call can hold it."""
        return budget

    def _sample(self, picks: list[Pick], logits: Tensor) -> list[Sample]:
        rows, halves = [pick.row for pick in picks], _gather(logits, picks)
        if self.options.return_logits:
            self.memory.require_logits(max(len(x.completion) for x in rows), self.stats.generated)
            for row, own in zip(rows, halves[0], strict=True):
                row.logits.append(own)
        return self.sampler(rows, *halves)

    def _record(self, picks: list[Pick], samples: list[Sample]) -> list[Pick]:
        """Returns the picks that follow from these."""
        for (row, *_), sample in zip(picks, samples, strict=True):
            if sample.problem:
                where = f"(row {row.index}, token {len(row.completion)})"
                raise PromptError(row.prompt_index, f"{sample.problem} {where}")
            row.completion.append(sample.token)
            row.logprobs.append(sample.logprob)
            row.sampling_logprobs.append(sample.sampling_logprob)
            row.entropy.append(sample.entropy)
            self.stopper.check(row)
            self.turns.ask(row)
        accepted = [pick for pick in picks if pick.is_accepted()]
        self.stats.generated += len(picks)
        self.stats.accepted += len(accepted)
        return [x.next() for x in accepted if not (x.row.finish_reason or x.row.is_waiting)]


def _gather(logits: Tensor, picks: Sequence[Pick]) -> list[Tensor]:
    """``[b, v]`` for each half. In plain decoding that is ``logits`` itself."""
    halves = map(list, zip(*(pick.sources for pick in picks), strict=True))
    whole = list(range(len(logits)))
    return [logits if x == whole else logits[to_device(x, logits.device)] for x in halves]

"""The decode loop: schedule, forward, sample, record."""

import time
from collections.abc import Generator
from contextlib import closing

import torch
from torch import Tensor, nn
from tqdm import tqdm

from rollout.budget import plan_budget
from rollout.cache import Cache
from rollout.cache.packed import PackedCache
from rollout.cache.padded import PaddedCache
from rollout.models import adapt
from rollout.models.tokenizers import Tokenizer
from rollout.options import EngineOptions, Options
from rollout.prompts import Prompts, encode_prompts
from rollout.request import Request
from rollout.result import Rollouts, Stats, collect
from rollout.row import Row
from rollout.sampling import Sample, Sampler
from rollout.scheduler import Scheduler
from rollout.stopping import Stopper

# Packing the weights costs about as much as this many decode steps save.
STEPS_TO_REPAY_PACKING = 16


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
        self.tokenizer, self.options, self.stats = tokenizer, options, Stats()
        self.model = adapt(model)
        vocab_size, device = self.model.vocab_size, self.model.device
        self.layout = engine.layout
        if self.layout == "auto":  # only the CPU has a kernel that reads the packed cache in place
            self.layout = "packed" if device.type == "cpu" else "padded"
        self.budget = plan_budget(self.model, engine)
        self.stopper = Stopper(options, tokenizer, vocab_size)
        banned = sorted(set(range(vocab_size)) - tokenizer.ids()) if tokenizer else []
        self.sampler = Sampler(options, self.stopper.tokens, banned, device)
        default_pad_id = (tokenizer.pad_id if tokenizer else None) or 0
        self.pad_id = default_pad_id if options.pad_id is None else options.pad_id
        ids = encode_prompts(
            prompts,
            attention_mask,
            tokenizer=tokenizer,
            pad_id=options.pad_id,
            vocab_size=vocab_size,
        )
        self.request = Request(ids, options, self.model.context, self.budget)

    def steps(self, first_prompt: int = 0) -> Generator[list[Row], None, None]:
        """Run the loop, and after each step yield the rows that gained a token in it."""
        cache = self._make_cache()
        try:
            self._tune()
            scheduler = Scheduler(self.request.rows(first_prompt), cache, self.budget, self.stats)
            while step := scheduler.schedule():
                with torch.no_grad():
                    batch = cache.prepare(step.spans)
                    logits = step.spread(self.model.logits(batch, cache.attend))
                    samples = self.sampler(step.rows, logits)
                self._record(step.rows, samples, logits)
                yield step.rows
        finally:  # a traceback keeps these objects alive, and must not keep their memory
            cache.close()
            self.model.close()

    def finished_rows(self, *, progress: bool, first_prompt: int = 0) -> Generator[Row, None, None]:
        """Run the loop, and yield each row as it ends."""
        bar = tqdm(
            total=len(self.request),
            initial=first_prompt * self.request.n,
            unit="row",
            miniters=0,  # so that the token count moves while no row ends
            disable=not progress,
        )
        with bar, closing(self.steps(first_prompt)) as steps:
            for rows in steps:
                ended = [row for row in rows if row.finish_reason]
                rate = self.stats.generated / self.stats.seconds
                bar.set_postfix_str(f"{self.stats.generated} tokens, {rate:.0f}/s", refresh=False)
                bar.update(len(ended))
                yield from ended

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

    def _record(self, rows: list[Row], samples: list[Sample], logits: Tensor) -> None:
        for index, (row, sample) in enumerate(zip(rows, samples, strict=True)):
            row.completion.append(sample.token)
            row.logprobs.append(sample.logprob)
            row.sampling_logprobs.append(sample.sampling_logprob)
            row.entropy.append(sample.entropy)
            if self.options.return_logits:
                row.logits.append(logits[index])
            self.stopper.check(row)
        self.stats.generated += len(rows)
        self.stats.seconds = time.perf_counter() - self._started

    def _make_cache(self) -> Cache:
        if self.layout == "padded":
            return PaddedCache(self.budget.cache_tokens, self.model.device)
        needed = self.request.most_cached(self.budget.rows)
        return PackedCache(min(needed, self.budget.cache_tokens), self.model.device)

    @torch.no_grad()
    def _tune(self) -> None:
        new = self.request.max_new_tokens
        steps = max([*new, sum(new) * self.request.n // self.budget.rows])
        self.model.tune(pack=self.budget.copy_weights and steps >= STEPS_TO_REPAY_PACKING)

"""What rewards say of a sample, and of many: their means, and pass@k."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rollout.errors import OptionError, OptionName
from rollout.schema import Checked, checked, option

Metrics = dict[str, float | None]


@dataclass
class Score:
    """What the rewards say of an episode."""

    total: float | None = None  # the weighted sum, or None if no reward gave a score
    failure: str | None = None  # why an environment or a reward gave no answer. That part counts 0
    outage: str | None = None  # the same for a failure that the policy cannot cause. It is left out
    by_name: dict[str, float | None] = field(default_factory=dict)  # each reward's own score
    parts: dict[str, float | None] = field(default_factory=dict)  # those and more, by their metrics
    columns: dict[str, Any] = field(default_factory=dict)  # for the table of samples
    logged: list[tuple[str, float]] = field(default_factory=list)  # calls of ``log_metric``


def _check_ks(name: str, value: Any) -> list[int]:
    return checked(name, value if isinstance(value, list) else [value], Sequence[int], at_least=1)


@dataclass(kw_only=True)
class PassOptions(Checked):
    pass_threshold: float = option(
        1.0, help="For pass@k: a sample passes if its reward is at least this."
    )
    pass_at: Any = option(
        None,
        check=_check_ks,
        help="The values of k for pass@k. By default, the powers of two below n, and n.",
    )

    def require_enough_samples(self, n: int) -> None:
        if (k := max(self.pass_at or [1])) > n:
            problem = f"has {k}, and ", OptionName("n"), f" gives only {n} samples"
            raise OptionError("pass_at", *problem)

    def summary(
        self, samples: Sequence[tuple[int, Score]], prompts: int, n: int, earlier: Metrics
    ) -> Metrics:
        """The metrics of so many prompts with ``n`` samples each, which come with their prompt.

        Failing must raise no mean, so a failed sample counts as the lowest reward so far, or as 0.
        ``earlier`` has the summary before. A sample that failed or is missing does not pass.
        """
        metrics, failed = Metrics(), sum(score.failure is not None for _, score in samples)
        names = ["reward", *(x for _, score in samples for x in score.parts)]
        whole = [(prompt, score) for prompt, score in samples if score.failure is None]
        for name in (x for x in dict.fromkeys(names) if not x.endswith("/timed_out")):
            values = given(x.total if name == "reward" else x.parts.get(name) for _, x in whole)
            lowest = min(given([0.0, earlier.get(f"lowest/{name}"), *values]))
            metrics |= {name: mean(values + [lowest] * failed), f"lowest/{name}": lowest}
        passed: dict[str, Counter[int]] = defaultdict(Counter)  # by suffix, and then by prompt
        for prompt, score in whole:
            parts = {f"/{name}": x for name, x in score.by_name.items() if len(score.by_name) > 1}
            for suffix, reward in {"": score.total, **parts}.items():
                passed[suffix][prompt] += reward is not None and reward >= self.pass_threshold
        ks = sorted(set(self.pass_at or [*(2**i for i in range(n.bit_length())), n]))
        return metrics | {
            f"pass@{k}{suffix}": sum(pass_at_k(n, x, k) for x in counts.values()) / prompts
            for suffix, counts in passed.items()
            for k in ks
        }


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of Chen et al. (2021): the share of all choices of ``k`` that pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def given(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are given."""
    return fmean(numbers) if (numbers := given(values)) else None

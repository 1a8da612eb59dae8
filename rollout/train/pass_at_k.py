"""pass@k: the chance that at least one of ``k`` samples of a prompt passes."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.errors import OptionError
from rollout.schema import checked

PASS_THRESHOLD_HELP = "For pass@k: a sample passes if its reward is at least this."
PASS_AT_HELP = "The values of k for pass@k. By default, the powers of two below n, and n."


def checked_pass_at(prefix: str, value: Any, n: int) -> list[int] | None:
    """The value of the config key ``pass_at``, which stands beside ``n`` after ``prefix``."""
    if value is None:
        return None
    name, values = f"{prefix}pass_at", value if isinstance(value, list) else [value]
    values = checked(name, values, Sequence[int], at_least=1)
    if max(values, default=1) > n:
        raise OptionError(name, f"has {max(values)}, and {prefix}n gives only {n} samples")
    return values


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of Chen et al. (2021): the share of all choices of ``k`` that pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


class PassRates:
    """Counts the samples that pass, by their whole reward and by each of its parts.

    Args:
        n: Samples per prompt. One that is never added, as its environment failed, does not pass.
        threshold: The lowest reward that passes.
        ks: The values of k. By default, the powers of two below ``n``, and ``n``.
    """

    def __init__(self, n: int, threshold: float, ks: Sequence[int] | None) -> None:
        self._n, self._threshold = n, threshold
        self._ks = sorted(set(ks or [*(2**i for i in range(n.bit_length())), n]))
        self._passed: dict[str, Counter[int]] = defaultdict(Counter)  # by suffix, then by prompt

    def add(self, prompt: int, total: float | None, by_name: Mapping[str, float | None]) -> None:
        parts = {f"/{name}": x for name, x in by_name.items()} if len(by_name) > 1 else {}
        for suffix, reward in {"": total, **parts}.items():
            self._passed[suffix][prompt] += reward is not None and reward >= self._threshold

    def metrics(self, prompts: int) -> dict[str, float]:
        """``pass@K``, and with several rewards ``pass@K/NAME``, as means over so many prompts."""
        return {
            f"pass@{k}{suffix}": sum(pass_at_k(self._n, x, k) for x in counts.values()) / prompts
            for suffix, counts in self._passed.items()
            for k in self._ks
        }

"""pass@k: the chance that at least one of ``k`` samples of a prompt passes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.errors import OptionError, OptionName
from rollout.schema import Checked, checked, option

Rewarded = tuple[int, float | None, Mapping[str, float | None]]  # a prompt, a reward and its parts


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

    def rates(self, samples: Iterable[Rewarded], prompts: int, n: int) -> dict[str, float]:
        """``pass@K``, and with several rewards ``pass@K/NAME``, as means over so many prompts.

        Each prompt has ``n`` samples. One that is not among ``samples`` does not pass.
        """
        passed: dict[str, Counter[int]] = defaultdict(Counter)  # by suffix, and then by prompt
        for prompt, total, by_name in samples:
            parts = {f"/{name}": x for name, x in by_name.items()} if len(by_name) > 1 else {}
            for suffix, reward in {"": total, **parts}.items():
                passed[suffix][prompt] += reward is not None and reward >= self.pass_threshold
        ks = sorted(set(self.pass_at or [*(2**i for i in range(n.bit_length())), n]))
        return {
            f"pass@{k}{suffix}": sum(pass_at_k(n, x, k) for x in counts.values()) / prompts
            for suffix, counts in passed.items()
            for k in ks
        }


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of Chen et al. (2021): the share of all choices of ``k`` that pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)

"""What a run's metrics say has gone wrong. The terminal and the report both show it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Row = Mapping[str, Any]  # of metrics.jsonl

STEPS_READ = 100  # a rare part is not in each
_FLAT = "frac_reward_zero_std"
_FLAT_STEPS = 5  # in a row, after which a part is said to have no signal
_USUAL_STOP_RATE = 0.25  # if a step has had it, the limit on tokens was once high enough
# An update is too large if the next step's entropy differs by this factor and by so many nats,
_ENTROPY_FACTOR, _ENTROPY_NATS = 2.0, 0.5
# or if the KL from the reference rises by so many nats per token.
_KL_NATS = 0.5


class Finding(NamedTuple):
    kind: str  # each is shown once
    text: str


def findings(rows: Sequence[Row]) -> Iterator[Finding]:
    """Those of the last step."""
    row = rows[-1]
    if len(rows) > 1 and rows[-2].get("lr") and (jump := _jump(rows[-2], row)):
        rate = f"optimizer.lr, which was {rows[-2]['lr']:g}, is probably too high"
        yield Finding("jump", f"Step {row['step']}: {jump} after one step's updates, so {rate}")
    has_equal_rewards = row.get("reward_std") == 0 and _FLAT in row and "teacher_kl" not in row
    if has_no_signal(row) or has_equal_rewards:
        kind, cause = _cause(rows, "")
        signal = "to learn from" if has_no_signal(row) else "from its rewards"
        yield Finding(kind, f"Step {row['step']} has no signal {signal}: {cause}")
        return
    for prefix in (key.removesuffix(_FLAT) for key in row if key.endswith(f"/{_FLAT}")):
        shares = [x[prefix + _FLAT] for x in rows[-STEPS_READ:] if prefix + _FLAT in x]
        if shares[-_FLAT_STEPS:] == [1] * _FLAT_STEPS and "teacher_kl" not in row:
            since = f"has given no signal in its last {_FLAT_STEPS} steps"
            _, cause = _cause(rows, prefix)
            yield Finding(prefix, f"Step {row['step']}: {prefix[:-1]} {since}: {cause}")


def has_no_signal(row: Row) -> bool:
    """PPO's advantages are never 0. With equal rewards, they are the value model's errors."""
    if "value_loss" in row:
        return row.get("reward_std") == 0
    return row.get("frac_advantage_zero", 0) == 1 or row.get("loss") is None


def _cause(rows: Sequence[Row], prefix: str) -> tuple[str, str]:
    row, stop_rates = rows[-1], [x.get(f"{prefix}stop_rate", 0) for x in rows[-STEPS_READ:]]
    reward, is_constant = row.get(f"{prefix}reward"), row.get(f"{prefix}reward_std") == 0
    kind, cause = "masked", "every advantage is 0, or its sample is masked"
    if reward is None:
        kind, cause = "unscored", "no reward gave any sample a score"
    elif is_constant:
        kind, cause = "constant", f"every reward was {reward:g}"
    elif row.get(prefix + _FLAT) == 1:
        kind, cause = "flat", "in every group, all the samples got the same reward"
    if stop_rates[-1] == 0:
        limit = f"at {row[f'{prefix}max_response_length']} tokens"
        advice = "If the reward needs a finished answer, raise max_generated_tokens."
        if max(stop_rates) >= _USUAL_STOP_RATE:
            advice = "Samples used to end, so read some: the policy may have broken down."
        return "cut off", f"every sample was cut off {limit}, and {cause}. {advice}"
    if kind == "constant":
        cause += f", though {stop_rates[-1]:.0%} of the samples ended by themselves. "
        cause += "Read some beside their answers: the reward may be wrong, or the task too hard."
    return kind, cause


def _jump(before: Row, after: Row) -> str | None:
    def has_jumped(key: str) -> bool:
        low, high = sorted(x.get(key, 0) for x in (before, after))
        return high > _ENTROPY_FACTOR * low and high > low + _ENTROPY_NATS

    # In a mix, the whole batch's also moves with the parts that are drawn.
    parts = [key.removesuffix("samples") + "entropy" for key in after if key.endswith("/samples")]
    if has_jumped("entropy") and (not parts or any(has_jumped(x) for x in parts if x in before)):
        entropies = before["entropy"], after["entropy"]
        return "the entropy went from {:.2f} to {:.2f} nats per token".format(*entropies)
    kls = [(x.get("kl") or 0) / max(x.get("response_length") or 0, 1) for x in (before, after)]
    if kls[1] > kls[0] + _KL_NATS:
        return "the KL from the reference went from {:.2f} to {:.2f} nats per token".format(*kls)
    return None

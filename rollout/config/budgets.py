"""The config section ``budgets``: the limits that a run works out from memory, once.

They decide which rows share a forward, and so the rounding. A GPU's free memory differs from run to
run, so they are saved with the config, for a rerun or a resume to use again.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rollout.distributed.ranks import Ranks, all_gather
from rollout.engine.budget import memory_to_plan_with, plan_budget
from rollout.engine.live_model import LiveModel
from rollout.engine.options import EngineOptions
from rollout.kernels.device import total_memory
from rollout.schema import Checked, option


@dataclass
class Budgets(Checked):
    made_for: str | None = option(
        None, help="The device and the model that these suit. For others, they are made again."
    )
    max_batch_size: int | None = option(None, at_least=1, help="The default of the engine's key.")
    max_cache_tokens: int | None = option(None, at_least=1, help="The default of the engine's key.")
    max_tokens_per_pass: int | None = option(None, at_least=1, help="The default of that key.")


class TrainingNeeds(NamedTuple):
    """The memory that training takes beside generation, in bytes."""

    optimizer: int = 0  # its state, which is yet to be allocated and stays while a run generates
    gradients: int = 0
    per_token: int = 0  # of activations


def fix_budgets(
    saved: Budgets,
    model: LiveModel,
    ranks: Ranks,
    needs: TrainingNeeds,
    *,
    rows: int | None,
    is_guided: bool,
) -> Budgets:
    """``saved`` if it was made for this set-up, and else new budgets that every rank can hold.

    Call it when every model is loaded, and before there is an optimizer. ``rows`` is how many will
    generate at once, if the config has decided that.
    """
    policy, draft = model.policy, model.draft
    weight_bytes = policy.weight_bytes + (draft.weight_bytes if draft else 0)
    parts = [
        f"{ranks.size} x {policy.device.type} with {total_memory(policy.device) / 1e9:.0f} GB",
        f"{weight_bytes:,} bytes of weights",
        "guidance" if is_guided else "",
    ]
    budget, tokens_per_pass = plan_budget(model, EngineOptions(), needs.optimizer), None
    if needs.per_token:
        parts.append(
            f"{needs.optimizer:,} of optimizer state, {needs.per_token:,} per trained token"
        )
        # The other half is for the head's logits, the backward pass and fragmentation.
        for_activations = memory_to_plan_with(model, needs.optimizer + needs.gradients) // 2
        tokens_per_pass = max(for_activations // needs.per_token, 1)
    own = Budgets(
        made_for=", ".join(filter(None, parts)),
        max_batch_size=budget.rows_with(2 if is_guided else 1),
        max_cache_tokens=plan_budget(
            model, EngineOptions(max_batch_size=rows), needs.optimizer
        ).cache_tokens,
        max_tokens_per_pass=tokens_per_pass,
    )
    by_rank = all_gather(own, ranks)
    if saved.made_for == by_rank[0].made_for:
        return saved

    def smallest(name: str) -> int | None:
        return min(filter(None, (getattr(each, name) for each in by_rank)), default=None)

    limits = {name: smallest(name) for name in vars(own) if name != "made_for"}
    return Budgets(made_for=by_rank[0].made_for, **limits)

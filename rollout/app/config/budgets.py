"""The config section ``budgets``: the limits that a run works out from memory, once.

They decide which rows share a forward, and so the rounding. A GPU's free memory differs from run to
run, so they are saved with the config, for a rerun or a resume to use again.
"""

from dataclasses import dataclass, replace

from rollout.distributed.groups import Group, all_gather
from rollout.engine.budget import plan_budget
from rollout.engine.live_model import LiveModel
from rollout.engine.options import EngineOptions
from rollout.kernels.device_memory import total_memory
from rollout.schema import option


@dataclass
class Budgets:
    made_for: str | None = option(
        None, help="The device and the model that these suit. For others, they are made again."
    )
    max_batch_size: int | None = option(None, at_least=1, help="The default of the engine's key.")
    max_cache_tokens: int | None = option(None, at_least=1, help="The default of the engine's key.")
    max_tokens_per_pass: int | None = option(None, at_least=1, help="The default of that key.")

    def as_defaults_of(self, options: EngineOptions) -> EngineOptions:
        return replace(
            options,
            max_batch_size=options.max_batch_size or self.max_batch_size,
            max_cache_tokens=options.max_cache_tokens or self.max_cache_tokens,
        )


def fix_budgets(
    saved: Budgets,
    model: LiveModel,
    group: Group,
    *,
    is_guided: bool,
    reserved: int = 0,
    tokens_per_pass: int | None = None,
    settings: str = "",
) -> Budgets:
    """``saved`` if it was made for this set-up, and else new budgets that every rank can hold.

    Args:
        reserved: Bytes that the run is yet to allocate, and that stay while it generates.
        tokens_per_pass: What this rank can hold in training.
        settings: Anything else that the budgets depend on, in words.
    """
    policy, draft = model.policy, model.draft
    weight_bytes = policy.weight_bytes + (draft.weight_bytes if draft else 0)
    parts = [
        f"{group.size} x {policy.device.type} with {total_memory(policy.device) / 1e9:.0f} GB",
        f"{weight_bytes:,} bytes of weights",
        "guidance" if is_guided else "",
        settings,
    ]
    budget = plan_budget(model, EngineOptions(), reserved)
    own = Budgets(
        made_for=", ".join(filter(None, parts)),
        max_batch_size=budget.rows_with(2 if is_guided else 1),
        max_cache_tokens=budget.cache_tokens,
        max_tokens_per_pass=tokens_per_pass,
    )
    by_rank = all_gather(own, group)
    if saved.made_for == by_rank[0].made_for:
        return saved

    def smallest(name: str) -> int | None:
        return min(filter(None, (getattr(each, name) for each in by_rank)), default=None)

    limits = {name: smallest(name) for name in vars(own) if name != "made_for"}
    return Budgets(made_for=by_rank[0].made_for, **limits)

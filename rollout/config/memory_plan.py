"""What a run will hold on its device, the refusal of one that cannot fit, and its budgets."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from rollout.config.run_config import Budgets, RunConfig
from rollout.config.train_config import TrainConfig
from rollout.data.mix import Mix
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import Ranks, all_gather
from rollout.engine import budget
from rollout.engine.live_model import LiveModel
from rollout.engine.options import EngineOptions
from rollout.errors import InputError
from rollout.kernels.device import free_memory, tensor_bytes, total_memory
from rollout.models import library_of
from rollout.scoring.head import head_bytes
from rollout.scoring.passes import activation_bytes
from rollout.terminal import say

_LORA_RANK = 16  # that a refusal suggests
_SHORTEST_SUGGESTION = 64  # for max_generated_tokens


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """An estimate for one rank, in bytes. Generation and the update take turns at their parts."""

    device: torch.device
    total: int
    # For the whole run.
    others: int  # reward models, a teacher, the driver and other programs
    weights: int
    reference: int
    copies: int  # in fp32
    optimizer: int
    # In generation.
    gathered: int  # the policy's whole weights, beside FSDP2's shards
    graphs: int
    per_cached_token: int
    # In an update.
    gradients: int
    per_pass: int  # the head's logits, and the layers that FSDP2 has gathered
    per_token: int
    most_per_token: int  # with a margin, for the budget of a pass
    # The cache and a pass hold at least the longest row, and at most all of a step's rows.
    longest: int
    rows: int
    cache_tokens: int = 0
    pass_tokens: int = 0

    @property
    def needed(self) -> int:
        always, generating, updating = (sum(each.values()) for each in self._parts())
        return always + max(generating, updating)

    def __str__(self) -> str:
        lines = [f"Memory plan: {_gb(self.needed)} of the {self.device.type}'s {_gb(self.total)}"]
        for when, parts in zip(("always", "generating", "updating"), self._parts(), strict=True):
            listed = ", ".join(f"{name} {_gb(size)}" for name, size in parts.items() if size)
            lines.append(f"  {when + ':':12}{listed}")
        return "\n".join(lines)

    def _parts(self) -> tuple[dict[str, int], ...]:
        cached, passed = (
            min(max(tokens, self.longest), self.rows * self.longest)
            for tokens in (self.cache_tokens, self.pass_tokens)
        )
        always = {
            "weights": self.weights,
            "fp32 copies": self.copies,
            "optimizer": self.optimizer,
            "reference": self.reference,
            "other models and programs": self.others,
        }
        generating = {
            "gathered weights": self.gathered,
            f"cache of {cached:,} tokens": cached * self.per_cached_token,
            "graphs": self.graphs,
        }
        one_pass = {f"one pass of {passed:,} tokens": self.per_pass + passed * self.per_token}
        return always, generating, {"gradients": self.gradients} | one_pass


class MemoryPlanner:
    """Plans for the models that get gradients, of which the policy has the name ``policy``.

    Args:
        state_share: The optimizer's state for a weight, as a multiple of that weight's bytes.
        holds_reference: Whether any reference is on the device already.
    """

    def __init__(
        self,
        cfg: TrainConfig,
        mix: Mix,
        link: StageLink,
        models: Mapping[str, nn.Module],
        live: LiveModel,
        state_share: float,
        holds_reference: bool,
    ) -> None:
        self._cfg, self._link, self._models, self._live = cfg, link, models, live
        policy, options, ranks = live.policy, cfg.training, link.ranks.size
        on_cpu = policy.device.type == "cpu"
        trained = [x for model in models.values() for x in _trained(model)]
        copied = [x for x in trained if options.fp32_master_weights and x.dtype != torch.float32]
        copies = 4 * sum(x.numel() for x in copied) // ranks
        weights = _bytes(x for model in models.values() for x in model.parameters()) // ranks
        kept = models["policy"].parameters() if cfg.other_reference else _trained(models["policy"])
        reference = _bytes(kept) // ranks if cfg.has_reference else 0
        total = total_memory(policy.device)
        # What is free on a CPU changes from moment to moment, and the system can swap.
        in_use = 0 if on_cpu else total - free_memory(policy.device)
        # There, too, a limit that is far above any real length has never cost anything.
        self._new_tokens = min(cfg.max_new_tokens, budget.LIKELY_LENGTH if on_cpu else 2**62)
        self._prompt = max(len(x.tokens) for x in mix.examples + mix.held_out)
        largest_layer = max(_bytes(layer.parameters()) for layer in policy.layers)
        rows = cfg.collecting.groups_at_once * cfg.sampling.n
        rows_at_once = min(rows, cfg.rows_at_once or budget.plan_budget(live, live.options).rows)
        self.plan = MemoryPlan(
            device=policy.device,
            total=total,
            others=max(in_use - weights - reference * holds_reference, 0),
            weights=weights,
            reference=reference,
            copies=copies,
            optimizer=round(state_share * (copies + (_bytes(trained) - _bytes(copied)) // ranks)),
            gathered=policy.weight_bytes if ranks > 1 else 0,
            graphs=0 if on_cpu else budget.bytes_beside_cache(live, rows_at_once),
            per_cached_token=budget.bytes_per_cached_token(policy),
            gradients=_bytes(trained) // ranks + copies,
            # Two layers are gathered at a time, and one has its gradients in fp32.
            per_pass=head_bytes(policy) + (5 * largest_layer if ranks > 1 else 0),
            per_token=self._per_token(options.enable_activation_checkpointing),
            most_per_token=self._per_token(options.enable_activation_checkpointing, margin=2),
            longest=min(self._prompt + self._new_tokens, policy.context),
            # An agent's rows have any number and length.
            rows=rows * (policy.context if any(x.players.agent for x in cfg.parts) else 1),
            cache_tokens=cfg.engine.max_cache_tokens or 0,
            pass_tokens=options.max_tokens_per_pass or 0,
        )

    def require_fit(self) -> None:
        """Refuse a run that does not fit even with the smallest budgets that its keys allow."""
        plan = self.plan
        if plan.needed <= plan.total:
            return
        remedies = dict(self._remedies())
        advice = "No key would make it fit. It needs more devices, larger ones or a smaller model."
        if alone := [name for name in remedies if self._fits(remedies, [name])]:
            advice = f"Any one of these would make it fit: {', '.join(alone)}"
        elif self._fits(remedies, together := list(remedies)):
            for name in reversed(remedies):  # those that change the run most are spared first
                if self._fits(remedies, others := [x for x in together if x != name]):
                    together = others
            advice = f"These together would make it fit: {' '.join(together)}"
        say(str(plan))
        sizes = f"it needs {_gb(plan.needed)}, and the {plan.device.type} has {_gb(plan.total)}"
        raise InputError(f"this run does not fit in memory: {sizes}. {advice}")

    def _fits(self, remedies: Mapping[str, dict[str, float]], names: Iterable[str]) -> bool:
        def scaled(plan: MemoryPlan, factors: dict[str, float]) -> MemoryPlan:
            sizes: Any = {part: round(getattr(plan, part) * x) for part, x in factors.items()}
            return replace(plan, **sizes)

        plan = reduce(scaled, (remedies[name] for name in names), self.plan)
        return plan.needed <= plan.total

    def _remedies(self) -> Iterator[tuple[str, dict[str, float]]]:
        """Overrides, each with the factors by which it changes the plan. The mildest come first."""
        plan, policy, link = self.plan, self._live.policy, self._link
        yield "engine.max_cache_tokens=null", {"cache_tokens": 0}
        yield "max_tokens_per_pass=null", {"pass_tokens": 0}
        checkpointed = self._per_token(is_checkpointed=True) / plan.per_token
        yield "enable_activation_checkpointing=true", {"per_token": checkpointed}
        if link.stages < link.ranks.size <= len(policy.layers):
            share = link.stages / link.ranks.size
            yield (
                f"pipeline_stages={link.ranks.size}",
                {"gathered": share, "per_cached_token": share},
            )
        if policy.dtype == torch.float32 and not plan.copies:  # what is trained stays in fp32 too
            frozen_share = 1 - plan.gradients / plan.weights
            halved = "reference", "gathered", "per_cached_token", "per_token"
            factors = {"weights": 1.5 - frozen_share, "gradients": 1.5}
            yield "dtype=bf16", factors | dict.fromkeys(halved, 0.5)
        for halvings in (1, 2, 3):
            if (tokens := self._new_tokens >> halvings) >= _SHORTEST_SUGGESTION:
                shorter = {"longest": min((self._prompt + tokens) / plan.longest, 1)}
                if halvings == 3 or self._fits({"": shorter}, [""]):
                    yield f"max_generated_tokens={tokens}", shorter
                    break
        yield "kl_coeff=0", {"reference": 0}
        if not library_of(model := self._models["policy"]).training.has_adapters(model):
            matrices = [x for x in policy.layers.parameters() if x.ndim > 1]
            adapters = sum(_LORA_RANK * sum(x.shape[-2:]) * x.shape[:-2].numel() for x in matrices)
            counts = {k: sum(map(Tensor.numel, _trained(x))) for k, x in self._models.items()}
            share = (adapters + sum(counts.values()) - counts["policy"]) / sum(counts.values())
            factors = dict.fromkeys(("copies", "optimizer", "gradients"), share)
            yield f"lora.rank={_LORA_RANK}", factors | {"reference": adapters / counts["policy"]}

    def _per_token(self, is_checkpointed: bool, margin: int = 1) -> int:
        return sum(
            activation_bytes(
                model, scalar=name != "policy", is_checkpointed=is_checkpointed, margin=margin
            )
            for name, model in self._models.items()
            if not isinstance(model, nn.Linear)  # a value head keeps nothing of its own
        )


def fix_budgets(cfg: RunConfig, model: LiveModel, ranks: Ranks, plan: MemoryPlan | None) -> Budgets:
    """The config's, if they were made for this set-up, and else new ones that every rank can hold.

    Call it when every model is loaded, and before there is an optimizer. Training has a ``plan``.
    """
    policy, draft = model.policy, model.draft
    weight_bytes = policy.weight_bytes + (draft.weight_bytes if draft else 0)
    device = f"{policy.device.type} with {total_memory(policy.device) / 1e9:.0f} GB"
    made_for = f"{ranks.size} x {device}, {weight_bytes:,} bytes of weights"
    made_for += ", guidance" if cfg.is_guided else ""
    state, tokens_per_pass = 0, None
    if plan is not None:
        state = plan.copies + plan.optimizer  # yet to be allocated, and held in generation too
        made_for += f", {state:,} of optimizer state, {plan.most_per_token:,} per trained token"
        # The other half is for the head's logits, the backward pass and fragmentation.
        for_activations = budget.memory_to_plan_with(model, state + plan.gradients) // 2
        tokens_per_pass = max(for_activations // plan.most_per_token, 1)
    rows = budget.plan_budget(model, EngineOptions(), state).rows_with(2 if cfg.is_guided else 1)
    with_chosen_rows = EngineOptions(max_batch_size=cfg.rows_at_once)
    cache_tokens = budget.plan_budget(model, with_chosen_rows, state).cache_tokens
    by_rank = all_gather((made_for, rows, cache_tokens, tokens_per_pass), ranks)
    set_ups, *limits = zip(*by_rank, strict=True)
    if cfg.budgets.made_for == set_ups[0]:
        return cfg.budgets
    return Budgets(set_ups[0], *(min(filter(None, each), default=None) for each in limits))


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _bytes(weights: Iterable[Tensor]) -> int:
    return sum(map(tensor_bytes, weights))


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 10**8 else f"{size / 1e6:.2g} MB"

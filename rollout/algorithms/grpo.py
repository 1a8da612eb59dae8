"""GRPO and its relatives: an advantage from each episode's reward, and a loss for each token.

Both are functions, which may be the user's. All else happens here, so that an update is the same
for any split of its rows over passes and processes.

Shapes: ``b`` rows, and ``r`` columns for their tokens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from rollout.advantages import grpo
from rollout.algorithms.advantage import Advantage, require_tensor
from rollout.algorithms.algorithm import KL_HELP, LOGGED, Algorithm, Batch, Loss, Targets
from rollout.algorithms.balancing import balancing_weight
from rollout.algorithms.importance import ImportanceOptions, importance
from rollout.errors import InputError, user_code
from rollout.losses import LossInputs, cispo, clipped, gspo, kl_estimate
from rollout.result import Rollouts
from rollout.schema import option
from rollout.usercode import without_partial


@dataclass(kw_only=True)
class GRPOOptions(ImportanceOptions):
    kl_coeff: float = option(0.0, at_least=0, help=KL_HELP)
    loss_normalisation: str = option(
        "token",
        choices=("token", "sequence", "constant"),
        help="token counts every token of an update the same, and sequence every sample. constant "
        "divides by the samples times max_generated_tokens.",
    )
    mask_truncated_completions: bool = option(
        False, help="Leave samples that reach max_generated_tokens out of the loss."
    )
    entropy_coef: float = option(0.0, help="The weight of a bonus for the mean entropy per token.")
    teacher_coeff: float = option(
        1.0, at_least=0, help="The weight of the teacher's logprob less the policy's."
    )


class GRPO(Algorithm):
    """``max_new_tokens`` is for the normalisation ``constant``. ``models`` go to ``Algorithm``."""

    def __init__(
        self,
        policy: nn.Module,
        options: GRPOOptions,
        max_new_tokens: int,
        advantage: Callable[..., Any] = grpo,
        loss: Callable[[LossInputs], Any] = clipped,
        **models: Any,
    ) -> None:
        super().__init__(policy, **models)
        self._options, self._max_new_tokens = options, max_new_tokens
        self._advantage, self._loss = Advantage(advantage), loss
        # The entropy's backward pass takes time, and none of our losses reads it.
        is_ours = without_partial(loss) in (clipped, gspo, cispo)
        self._needs_entropy = bool(options.entropy_coef) or not is_ours

    def targets(self, batch: Batch) -> Targets:
        out, options = batch.out, self._options
        advantages = self._advantage(batch)[out.episode_index, None]
        targets = {} if batch.reference is None else {"reference": batch.reference}
        targets["is_reweighed"] = torch.full((len(out),), batch.is_reweighed)
        has_more = self._needs_entropy or balancing_weight(self.policy)
        if batch.reference is None and batch.teacher is None and not has_more:
            # Each token's loss is then a multiple of its episode's advantage.
            targets["is_needed"] = (self._mask(out) & (advantages != 0)).any(1)
        needs_logprobs = options.needs_trainers_logprobs(is_reweighed=batch.is_reweighed)
        needs_logprobs |= batch.reference is not None
        has_one_update = sum(map(len, batch.epochs)) == 1  # whose own forward then gives them
        if batch.teacher is not None or (needs_logprobs and not has_one_update):
            targets["logprobs"] = batch.run(self.score, targets)
        if batch.teacher is not None:
            advantages = advantages + options.teacher_coeff * (batch.teacher - targets["logprobs"])
        return targets | {"advantages": advantages.where(self._mask(out), 0)}

    def loss(self, out: Rollouts, targets: Targets, minibatch: Rollouts) -> Loss:
        options, scores = self._options, self.scores(out, entropy=self._needs_entropy)
        logprobs, mask = scores.logprobs, self._mask(out)
        entropy = out.entropy if scores.entropy is None else scores.entropy
        for each in (logprobs, entropy):
            if each.requires_grad:  # a loss may well be 0 / 0 where the mask is false
                each.register_hook(lambda grad: grad.where(mask, 0))
        trainers = targets.get("logprobs", logprobs.detach())
        drawn = importance(options, out, trainers, is_reweighed=bool(targets["is_reweighed"].any()))
        inputs = LossInputs(
            logprobs=logprobs,
            entropy=entropy,
            old_logprobs=drawn.old_logprobs,
            sampler_logprobs=out.sampling_logprobs,
            reference_logprobs=targets.get("reference"),
            advantages=targets["advantages"],
            mask=mask,
            rollouts=out,
        )
        losses, logged = self._token_losses(inputs)

        share = _Share(out, mask, minibatch, self._mask(minibatch), options.loss_normalisation)
        loss = policy_loss = share.of_loss(losses * drawn.weights, self._max_new_tokens)
        if "reference" in targets:
            kl = kl_estimate(logprobs, targets["reference"])
            loss = loss + options.kl_coeff * share.of_loss(kl, self._max_new_tokens)
        if options.entropy_coef:
            loss = loss - options.entropy_coef * share.of_token_mean(entropy)

        metrics = {LOGGED + name: share.of_metric(x) for name, x in logged.items()}
        metrics |= {name: share.of_token_mean(x) for name, x in drawn.metrics.items()}
        return Loss(loss, scores, metrics | {"policy_loss": policy_loss})

    def _mask(self, out: Rollouts) -> Tensor:
        """``[b, r]``, true on the tokens that count."""
        if not self._options.mask_truncated_completions:
            return out.response_mask
        is_whole = out.response_mask.new_tensor([x != "length" for x in out.finish_reasons])
        return out.response_mask & is_whole[:, None]

    def _token_losses(self, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Call the loss. Its result and each of its metrics are ``[b, r]``."""
        with user_code("the loss"):
            result = self._loss(inputs)
        has_metrics = isinstance(result, tuple) and len(result) == 2
        losses, metrics = result if has_metrics else (result, {})
        require_tensor("the loss", losses, inputs.mask, "one loss per token, not their mean")
        if not losses.requires_grad:
            raise InputError(
                "the loss has no gradient: it must use batch.logprobs or batch.entropy"
            )
        if not isinstance(metrics, Mapping):
            raise InputError(f"the loss must return its metrics as a dict, not {metrics!r:.100}")
        return losses, {str(x): _per_token(str(x), metrics[x], inputs.mask) for x in metrics}


class _Share:
    """What some rows of a minibatch add to a mean over all of it."""

    def __init__(
        self, out: Rollouts, mask: Tensor, minibatch: Rollouts, whole_mask: Tensor, kind: str
    ) -> None:
        self._mask, self._own, self._kind = mask, out.episode_index, kind
        index = minibatch.episode_index
        self._episodes = len(index.unique())
        self._tokens = index.new_zeros(int(index.max()) + 1).index_add(0, index, whole_mask.sum(1))

    def of_loss(self, x: Tensor, max_new_tokens: int) -> Tensor:
        """An episode that is masked still counts as one."""
        if self._kind == "token":
            return self.of_token_mean(x)
        if self._kind == "sequence":
            return self._of_episode_means(x) / self._episodes
        return x.where(self._mask, 0).sum() / (self._episodes * max_new_tokens)

    def of_metric(self, x: Tensor) -> Tensor:
        """Of a true mean: over the episodes that count if the loss is, and else over tokens."""
        if self._kind == "sequence":
            return self._of_episode_means(x) / self._tokens.count_nonzero().clamp(min=1)
        return self.of_token_mean(x)

    def of_token_mean(self, x: Tensor) -> Tensor:
        return x.where(self._mask, 0).sum() / self._tokens.sum().clamp(min=1)

    def _of_episode_means(self, x: Tensor) -> Tensor:
        return (x.where(self._mask, 0).sum(1) / self._tokens[self._own].clamp(min=1)).sum()


def _per_token(name: str, metric: Any, mask: Tensor) -> Tensor:
    """A number, or a tensor with one for each sample or each token, as ``[b, r]``."""
    b, r = mask.shape
    if isinstance(metric, Real):
        metric = torch.tensor(float(metric))
    if not isinstance(metric, Tensor) or metric.shape not in ((), (b,), (b, 1), (b, r)):
        raise InputError(
            f"the loss's metric {name!r} must be a number, or a tensor of shape [{b}] or [{b}, {r}]"
        )
    metric = metric.detach().to(mask.device, torch.float32)
    return (metric[:, None] if metric.ndim == 1 else metric).expand(b, r)

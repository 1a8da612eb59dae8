"""The truth for the training step: the papers' formulas, on one unpadded row at a time.

It imports nothing of ours. ``keys`` has the names of the config's.
"""

import copy
from typing import NamedTuple

import torch

from tests import plain_replay

FILTERS = ("top_k", "top_p", "min_p")


class Sample(NamedTuple):
    group: int
    ids: list[int]  # the prompt and all that follows it
    sampled: list[int]  # the places in ``ids`` of the tokens that the policy wrote
    ending: str  # stop, length or error
    reward: float | None
    allowed: list[list[int]]  # for each sampled token, the ids that a grammar and the bans left
    episode: int  # the rows of an agent's attempt have the same, with one ending and one reward
    images: dict | None = None  # the processor's other inputs
    part: int = 0  # of a mix
    ages: list[int] | None = None  # for each sampled token, how many steps ago it was sampled


class Drawn(NamedTuple):
    logprobs: torch.Tensor
    sets: list  # for each token, the last arguments of ``replayed``
    experts: dict  # by layer
    whole_logprobs: torch.Tensor  # over the whole vocabulary


class PlainTrainer:
    def __init__(self, policy, value_model, make_optimizer, keys):
        self.policy, self.reference, self.keys = policy.eval(), copy.deepcopy(policy), keys
        models = {"policy": policy} | ({"value": value_model} if value_model else {})
        named = (each for name, model in models.items() for each in model.named_parameters(name))
        self.weights = {name: weight for name, weight in named if weight.requires_grad}
        self.value_model, self.optimizer = value_model, make_optimizer(self.weights.values())
        self.steps, self.explained_variance = 0, None
        self.by_age = []  # the policy at the start of this step, of the one before, and so on

    def rewards(self, samples):
        """By index, for the samples to train on. A failure is no better than 0 or its group."""
        given = {i: 0.0 if x.ending == "error" else x.reward for i, x in enumerate(samples)}
        if self.keys["penalise_no_eos"]:
            given |= {i: -1.0 for i, x in enumerate(samples) if x.ending != "stop"}
        rewards = {i: reward for i, reward in given.items() if reward is not None}
        whole = {i: reward for i, reward in rewards.items() if samples[i].ending != "error"}
        for i in rewards.keys() - whole.keys():
            peers = [whole[j] for j in whole if samples[j].group == samples[i].group]
            peers = peers or [whole[j] for j in whole if samples[j].part == samples[i].part]
            if peers:
                rewards[i] = min(rewards[i], *peers)
            else:  # nothing says what a failure is worth
                del rewards[i]
        return rewards

    def step(self, samples, minibatches):
        """Update on each list of indices. Returns the mean KL per sample before that."""
        rewards, is_ppo = self.rewards(samples), self.value_model is not None
        self.steps += 1
        self.by_age.insert(0, copy.deepcopy(self.policy))
        if not rewards:
            return None
        with torch.no_grad():
            drawn = {i: self.as_drawn(samples[i]) for i in rewards}
            old = {i: self.forward(self.policy, samples[i], drawn[i]) for i in rewards}
            reference = {i: self.forward(self.reference, samples[i], drawn[i])[0] for i in rewards}
        weights = {i: self.importance(old[i][0], drawn[i].logprobs) for i in rewards}
        kl = {i: old[i][0] - reference[i] for i in rewards}
        targets = self.gae(rewards, kl, old) if is_ppo else self.advantages(samples, rewards)
        if not self.is_weighted():  # then the ratio starts from the sampler's logprobs
            name = "logprobs" if self.keys["sampling_replay"] else "whole_logprobs"
            old = {i: (getattr(drawn[i], name), *old[i][1:]) for i in rewards}
        for rows in minibatches:
            now = {i: self.forward(self.policy, samples[i], drawn[i]) for i in rows}
            if is_ppo:
                loss = torch.cat(
                    [self.ppo(now[i], old[i], weights[i], *targets[i]) for i in rows]
                ).mean()
            else:
                masks = self.keys["mask_truncated_completions"]
                kept = [i for i in rows if not (masks and samples[i].ending == "length")]
                losses = [
                    self.grpo(now[i][0], old[i][0], reference[i], weights[i], targets[i])
                    for i in kept
                ]
                episodes = {samples[i].episode: [] for i in rows}
                for i, each in zip(kept, losses, strict=True):
                    episodes[samples[i].episode].append(each)
                losses = [torch.cat(each) for each in episodes.values() if each]
                loss = self.normalised(losses, len(episodes)) + 0 * now[rows[0]][0].sum()
            (loss + self.balancing([x for i in rows for x in now[i][2]])).backward()
            if self.steps <= self.keys.get("critic_warmup_steps", 0):
                self.policy.zero_grad()
            torch.nn.utils.clip_grad_norm_(self.weights.values(), self.keys["clip_grad_norm"])
            self.optimizer.step()
            self.optimizer.zero_grad()
        return sum(x.sum().item() for x in kl.values()) / len({samples[i].episode for i in kl})

    def as_drawn(self, sample):
        """What the sampler made of each token, under the weights that it then had."""
        ages, logits = sample.ages or [0] * len(sample.sampled), {}
        for age in dict.fromkeys(ages):  # so the experts are those of the row's newest weights
            with plain_replay.routers(self.by_age[age]) as experts:
                output = self.by_age[age](torch.tensor([sample.ids]), **sample.images or {})
            logits[age] = getattr(output, "logits", output)[0]
        sets, logprobs, whole = [], [], []
        for count, (place, allowed) in enumerate(zip(sample.sampled, sample.allowed, strict=True)):
            scores = logits[ages[count]][place - 1].clone()
            whole.append((scores / self.keys["temperature"]).log_softmax(0)[sample.ids[place]])
            written = [sample.ids[x] for x in sample.sampled[:count]]
            scores[written] -= self.keys.get("presence_penalty", 0)
            is_allowed = torch.zeros_like(scores, dtype=torch.bool).index_fill(
                0, torch.tensor(allowed), True
            )
            scores = scores.masked_fill(~is_allowed, -torch.inf) / self.keys["temperature"]
            scores = plain_replay.filtered(scores, **self.keys)
            sets.append((is_allowed, scores.isfinite(), any(map(self.keys.get, FILTERS))))
            logprobs.append(scores.log_softmax(0)[sample.ids[place]])
        # The last token was never read, so it has no experts to keep.
        experts = {i: x[:-1] for i, x in experts.items()}
        return Drawn(torch.stack(logprobs), sets, experts, torch.stack(whole))

    def is_weighted(self):
        return self.keys["old_logprobs"] == "trainer" or "presence_penalty" in self.keys

    def importance(self, old, samplers):
        ratio, limits = (old - samplers).exp(), self.keys["importance_mask"]
        weights = ratio if self.is_weighted() else torch.ones_like(ratio)
        return (
            weights * ((limits[0] <= ratio) & (ratio <= limits[1]))
            if limits
            else weights.clamp(max=2)
        )

    def forward(self, model, sample, drawn):
        """The logprob of each sampled token and the value before it, and any routers' logits."""
        ids, before, hidden = torch.tensor([sample.ids]), [x - 1 for x in sample.sampled], []
        norm = [module for name, module in model.named_modules() if name.endswith("norm")][-1]
        experts = drawn.experts if self.keys["routing_replay"] else None
        hook = norm.register_forward_hook(lambda _, __, output: hidden.append(output[0]))
        with hook, plain_replay.routers(model, experts):
            output = model(ids, **sample.images or {})
        logits = getattr(output, "logits", output)[0, before] / self.keys["temperature"]
        logprobs = logits.log_softmax(-1)[range(len(before)), ids[0, sample.sampled]]
        if self.keys["sampling_replay"]:
            tokens = zip(logits, ids[0, sample.sampled], drawn.sets, strict=True)
            logprobs = torch.stack(
                [plain_replay.replayed(x, token, *own) for x, token, own in tokens]
            )
        values = None
        if isinstance(self.value_model, torch.nn.Linear):
            values = self.value_model(hidden[0])[before, 0]
        elif self.value_model is not None:
            values = self.value_model(ids).logits[0, before, 0]
        return logprobs, values, getattr(output, "router_logits", None) or ()

    def advantages(self, samples, rewards):
        name, found = self.keys["algorithm"], {}
        firsts = {samples[i].episode: i for i in reversed(rewards)}
        for i, reward in rewards.items():
            group = [rewards[j] for j in firsts.values() if samples[j].group == samples[i].group]
            found[i] = reward - sum(group) / len(group)
            if len(group) > 1 and name == "rloo":
                found[i] = reward - (sum(group) - reward) / (len(group) - 1)
            elif len(group) > 1 and name not in ("dr_grpo", "reinforce_pp"):
                found[i] /= torch.tensor(group).std().item() + 1e-4
        spread = torch.tensor([found[i] for i in firsts.values()]).std().item() + 1e-4
        return {i: x / spread for i, x in found.items()} if name == "reinforce_pp" else found

    def grpo(self, logprobs, old, reference, weights, advantage):
        name, ratio = self.keys["algorithm"], (logprobs - old).exp()
        if name == "gspo":
            ratio = (logprobs - old).mean().exp().expand_as(old)
        low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}.get(name, (0.2, 0.2))
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        if name == "cispo":
            gain = ratio.detach().clamp(max=5) * advantage * logprobs
        k3 = (reference - logprobs).exp() - (reference - logprobs) - 1
        return self.keys["kl_coeff"] * k3 - weights * gain

    def normalised(self, losses, episodes):
        if self.keys["loss_normalisation"] == "sequence":
            return sum(x.mean() for x in losses) / episodes
        tokens = max(sum(map(len, losses)), 1)
        if self.keys["loss_normalisation"] == "constant":
            tokens = episodes * self.keys["max_generated_tokens"]
        return sum(x.sum() for x in losses) / tokens

    def gae(self, rewards, kl, old):
        """Each sample's whitened advantages, and its returns."""
        gamma, lmbda, found = self.keys["gamma"], self.keys["lmbda"], {}
        for i, reward in rewards.items():
            deltas = -self.keys["kl_coeff"] * kl[i] - old[i][1]
            deltas += torch.cat([gamma * old[i][1][1:], torch.tensor([reward])])
            decay = (gamma * lmbda) ** torch.arange(len(deltas))
            sums = [deltas[t:] @ decay[: len(deltas) - t] for t in range(len(deltas))]
            found[i] = torch.stack(sums)
        every = torch.cat([*found.values()])
        returns = every + torch.cat([old[i][1] for i in found])
        self.explained_variance = (1 - every.var() / returns.var()).item()
        return {i: ((x - every.mean()) / every.std(), x + old[i][1]) for i, x in found.items()}

    def ppo(self, now, old, weights, advantages, returns):
        ratio, near = (now[0] - old[0]).exp(), now[1].clamp(old[1] - 0.2, old[1] + 0.2)
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return (
            0.1 * 0.5 * torch.maximum((now[1] - returns) ** 2, (near - returns) ** 2)
            - weights * gain
        )

    def balancing(self, router_logits):
        """The Switch Transformer's loss, over all the layers and tokens of a minibatch."""
        if not router_logits:
            return 0
        config, shares = self.policy.config, torch.cat(router_logits).softmax(-1)
        chosen = shares.topk(config.num_experts_per_tok).indices
        load = torch.zeros_like(shares).scatter(1, chosen, 1.0).mean(0)
        return config.router_aux_loss_coef * len(load) * load @ shares.mean(0)

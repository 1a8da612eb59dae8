"""PPO in plain PyTorch. SmolLM2-135M learns to continue an opening with positive text.

python examples/plain_ppo.py [STEPS]
"""

import copy
import sys

import torch
import torch.nn.functional as F
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

import rollout


def train(policy, critic, tokenizer, prompts, reward, *, steps, lr=3e-5, kl_coeff=0.02):
    """Yields each step's mean of ``reward(texts)``, which gets prompts with their completions."""
    engine, reference = rollout.Engine(policy, tokenizer=tokenizer), copy.deepcopy(policy)
    weights = [*policy.parameters(), *critic.parameters()]
    optimizer = torch.optim.AdamW(weights, lr, weight_decay=0, fused=True)
    for _ in range(steps):
        out = engine.generate(prompts, max_new_tokens=16, n=8)  # on the weights as they are now
        mask, rows = out.response_mask, torch.arange(len(out))
        texts = [prompts[i] + text for i, text in zip(out.prompt_index, out.texts, strict=True)]
        scores = torch.tensor(reward(texts), device=mask.device)  # [b]
        with torch.no_grad():
            rewards = kl_coeff * (rollout.score(reference, out) - out.logprobs)  # [b, r]
            rewards[rows, out.lengths - 1] += scores
            old_values = rollout.values(critic, out)
            advantages = gae(rewards, old_values)
            returns = advantages + old_values
            advantages = (advantages - advantages[mask].mean()) / (advantages[mask].std() + 1e-8)

        for part in torch.randperm(len(out)).chunk(2):
            batch, gain = out[part], advantages[part]
            ratio = (rollout.score(policy, batch) - batch.logprobs).exp()
            policy_loss = torch.maximum(-gain * ratio, -gain * ratio.clamp(0.8, 1.2))
            value_loss = (rollout.values(critic, batch) - returns[part]).square()
            (policy_loss + 0.1 * value_loss)[batch.response_mask].mean().backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        yield scores.mean().item()


def gae(rewards, values, lmbda=0.95):
    """Rewards and values are 0 past a row's end, so this needs no mask."""
    advantages = rewards + F.pad(values[:, 1:], (0, 1)) - values
    for t in reversed(range(values.shape[1] - 1)):
        advantages[:, t] += lmbda * advantages[:, t + 1]
    return advantages


if __name__ == "__main__":
    torch.manual_seed(0)
    name, fp32 = "HuggingFaceTB/SmolLM2-135M", {"dtype": "float32"}
    policy = AutoModelForCausalLM.from_pretrained(name, **fp32)
    critic = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, **fp32)
    torch.nn.init.zeros_(critic.score.weight)
    judge = pipeline(model="distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    def positive(texts):
        verdicts = judge(texts, batch_size=32)
        return [x["score"] if x["label"] == "POSITIVE" else 1 - x["score"] for x in verdicts]

    prompts = ["The movie was", "I thought the food was", "This book is", "Our trip to the coast"]
    tokenizer, steps = AutoTokenizer.from_pretrained(name), int((sys.argv[1:] or [10])[0])
    for step, mean in enumerate(train(policy, critic, tokenizer, prompts, positive, steps=steps)):
        print(f"step {step + 1}: reward {mean:.2f}", flush=True)

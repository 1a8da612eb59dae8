"""Each algorithm's gradient on one batch, against TRL's own code and against values by hand."""

import os
from dataclasses import replace

import pytest
import torch

import rollout
from rollout.algorithms.algorithm import Batch
from rollout.algorithms.grpo import GRPO
from rollout.distributed.ranks import ALONE
from rollout.scoring.passes import Passes
from tests import tiny

pytest.importorskip("torchtune")
LONGEST, N = 9, 4
REWARDS = torch.tensor([0.0, 1, 1, 3, 2, 2, 2, 2, -1, 0.5, 4, 0])
TRL_SETTINGS = {
    "algorithm=grpo": {"loss_type": "dapo"},  # TRL names a normalisation after its paper
    "algorithm=grpo loss_normalisation=sequence": {"loss_type": "grpo"},
    "algorithm=dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "algorithm=dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "algorithm=gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "algorithm=cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "algorithm=dapo mask_truncated_completions=true entropy_coef=0.1": {
        "loss_type": "dapo",
        "epsilon_high": 0.28,
        "mask_truncated_completions": True,
        "entropy_coef": 0.1,
    },
    "algorithm=dr_grpo mask_truncated_completions=true entropy_coef=0.1": {
        "loss_type": "dr_grpo",
        "scale_rewards": "none",
        "mask_truncated_completions": True,
        "entropy_coef": 0.1,
    },
    "loss_normalisation=sequence mask_truncated_completions=true": {
        "loss_type": "grpo",
        "mask_truncated_completions": True,
    },
}


def algorithm_of(keys, model):
    from rollout.recipes import grpo

    from rollout.config.reading import load_config

    keys = [*keys.split(), "kl_coeff=0", f"max_generated_tokens={LONGEST}", "device=cpu"]
    cfg = load_config(grpo.Config, "smollm2/grpo", keys)
    return GRPO(model, cfg.grpo, LONGEST, cfg.advantage_source.build(), cfg.loss_source.build())


def as_batch(out, updates=1, teacher=None):
    epochs = [[torch.arange(len(out))]] * updates
    passes = Passes(ALONE, tokens=10**6)
    return Batch(
        out=out,
        groups=out.prompt_index,
        rewards=REWARDS,
        reference=None,
        teacher=teacher,
        epochs=epochs,
        passes=passes,
    )


def gradient(model, loss):
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])


@torch.no_grad()
def move(model, size):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight += size * weight.std() * torch.randn(weight.shape, generator=generator)


@pytest.fixture
def sampled():
    """A model, its prompts and a batch in which some samples stop and some are cut off."""
    model, tokenizer = tiny.llama(vocab=tiny.BYTE_VOCAB), tiny.byte_tokenizer()
    prompts = ["Hi", "A longer one", "And a third"]

    def likelier_end(rows, logits):
        return logits.index_add(1, torch.tensor([tiny.EOS]), torch.full((len(logits), 1), 4.0))

    options = {"stop_tokens": [tiny.EOS], "logits_processors": [likelier_end], "seed": 0}
    out = rollout.generate(
        model, prompts, tokenizer=tokenizer, n=N, max_new_tokens=LONGEST, **options
    )
    assert set(out.finish_reasons) == {"stop", "length"}
    return model, prompts, replace(out, sampling_logprobs=out.logprobs)


@pytest.fixture
def trl():
    yield pytest.importorskip("trl")
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.mark.parametrize("keys", TRL_SETTINGS)
@pytest.mark.parametrize("moves", [False, True], ids=["first update", "later update"])
def test_the_gradient_is_trls(keys, moves, sampled, trl, tmp_path):
    from datasets import Dataset

    model, prompts, out = sampled
    rows = [row[mask].tolist() for row, mask in zip(out.tokens, out.attention_mask, strict=True)]
    given = {
        "prompt_ids": [x[: -len(y)] for x, y in zip(rows, out.completions, strict=True)],
        "completion_ids": out.completions,
        "logprobs": None,
    }
    updates = 2 if moves else 1
    trainer = trl.GRPOTrainer(
        model=model,
        processing_class=tiny.byte_tokenizer(),
        rollout_func=lambda *_: dict(given),
        reward_funcs=lambda **_: REWARDS.tolist(),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        args=trl.GRPOConfig(
            str(tmp_path),
            **TRL_SETTINGS[keys],
            per_device_train_batch_size=len(out),
            num_generations=N,
            num_iterations=updates,
            max_completion_length=LONGEST,
            activation_checkpointing=False,
            bf16=False,
            use_cpu=True,
        ),
    )
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    inputs = trainer._generate_and_score_completions(
        [{"prompt": x} for x in prompts for _ in range(N)]
    )
    ours = algorithm_of(keys, model)
    with torch.no_grad():
        targets = ours.targets(as_batch(out, updates))
    if moves:
        move(model, 0.25)
    loss = ours.loss(out, targets, out)
    assert bool(loss.metrics["logged/clip_fraction"] > 0) == moves
    expected = gradient(model, trainer.compute_loss(model, inputs))
    assert (gradient(model, loss.value) - expected).norm() < 1e-5 * expected.norm()


def by_hand(model, out, advantages, row_weights):
    """REINFORCE on the model's own logprobs. It is the clipped loss while the ratio is 1."""
    from tests import oracle

    loss = 0
    for row, completion in enumerate(out.completions):
        prompt = out.tokens[row, : out.prompt_length][out.attention_mask[row, : out.prompt_length]]
        logprobs = oracle.logprobs(model, prompt.tolist(), completion, 1)
        loss = loss - row_weights[row] * (advantages[row] * logprobs).sum()
    return gradient(model, loss)


def our_gradient(keys, model, out, **options):
    algorithm = algorithm_of(keys, model)
    with torch.no_grad():
        targets = algorithm.targets(as_batch(out, **options))
    return gradient(model, algorithm.loss(out, targets, out).value)


def assert_same(ours, expected):
    assert (ours - expected).norm() < 2e-5 * expected.norm()


CENTRED = [-1.25, -0.25, -0.25, 1.75, 0, 0, 0, 0, -1.875, -0.375, 3.125, -0.875]


def test_rloo_by_hand(sampled):
    model, _, out = sampled
    advantages = [-5 / 3, -1 / 3, -1 / 3, 7 / 3, 0, 0, 0, 0, -2.5, -0.5, 12.5 / 3, -3.5 / 3]
    expected = by_hand(model, out, advantages, 1 / (12 * out.lengths))
    assert_same(our_gradient("algorithm=rloo", model, out), expected)


def test_reinforce_pp_by_hand(sampled):
    model, _, out = sampled
    spread = (18.9375 / 11) ** 0.5 + 1e-4
    expected = by_hand(model, out, [x / spread for x in CENTRED], [1 / out.lengths.sum()] * 12)
    assert_same(our_gradient("algorithm=reinforce_pp", model, out), expected)


@pytest.mark.parametrize("updates", [1, 2])
def test_each_token_is_weighted_by_the_trainers_probability_over_the_samplers(sampled, updates):
    model, _, out = sampled
    ratios = torch.tensor([0.5, 1, 1.5, 3, 9, 0.1, 1, 2.5, 1]).expand(12, -1)
    out = replace(out, sampling_logprobs=out.logprobs - ratios.log(), logprobs=out.logprobs + 0.3)
    capped = torch.tensor([0.5, 1, 1.5, 2.2, 2.2, 0.1, 1, 2.2, 1])
    advantages = [x * capped[:length] for x, length in zip(CENTRED, out.lengths, strict=True)]
    expected = by_hand(model, out, advantages, [1 / (12 * LONGEST)] * 12)
    keys = "algorithm=dr_grpo importance_cap=2.2"
    assert_same(our_gradient(keys, model, out, updates=updates), expected)


@pytest.mark.parametrize("loss", ["clipped", "gspo", "cispo"])
def test_a_teacher_adds_to_each_tokens_advantage(sampled, loss):
    model, _, out = sampled
    gaps = torch.linspace(-2, 1, LONGEST)
    advantages = [x + 0.5 * gaps[:length] for x, length in zip(CENTRED, out.lengths, strict=True)]
    expected = by_hand(model, out, advantages, [1 / (12 * LONGEST)] * 12)
    keys = f"algorithm=dr_grpo teacher_coeff=0.5 loss=rollout.losses.{loss}"
    assert_same(our_gradient(keys, model, out, teacher=out.logprobs + gaps), expected)

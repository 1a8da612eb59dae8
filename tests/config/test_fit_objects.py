"""Objects that ``fit`` is given keep their names, their arguments and their gradients."""

import functools
import sys

import pytest
import torch
import yaml

import rollout
from tests import tiny
from tests.runs import history


def test_a_loss_that_wraps_one_of_ours_gets_the_entropys_gradient(fit):
    found = []

    @functools.wraps(rollout.losses.clipped)
    def loss(batch, **arguments):
        found.append(batch.entropy.requires_grad)
        return rollout.losses.clipped(batch, **arguments)

    fit(loss=loss, max_steps=1)
    assert found
    assert all(found)


def test_a_reward_from_a_factory_has_the_name_that_it_was_given(fit):
    def modulo(k):
        def reward(*, completion_ids):
            return [sum(ids) % k for ids in completion_ids]

        reward.__name__ = f"mod{k}"
        return reward

    fit(rewards=[modulo(3), modulo(5)], max_steps=1)
    assert {"reward/mod3", "reward/mod5"} <= history("fitted")[0].keys()


def test_an_object_that_calls_its_forward_gets_the_arguments_of_that(fit):
    class Constant:
        def __call__(self, *arguments, **named):
            return self.forward(*arguments, **named)

        def forward(self, completions):
            return [7] * len(completions)

    fit(rewards=[Constant()], max_steps=1)
    assert history("fitted")[0]["reward"] == 7


def test_a_worker_imports_no_torch_for_the_trainers_state(fit):
    def reward(completions, **kwargs):
        return [kwargs["trainer_state"].max_steps + 10 * ("torch" in sys.modules)] * len(
            completions
        )

    fit(rewards=[{"_component_": reward, "workers": 1}], max_steps=1)
    assert history("fitted")[0]["reward"] == 1


def test_a_key_may_refer_to_an_object(fit, tokenizer, tmp_path):
    keys = {"teacher_model": "${policy_model}", "max_generated_tokens": 4, "batch_size": 2, "n": 2}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(keys | {"max_steps": 1}))
    rollout.fit(
        "grpo",
        tmp_path / "own.yaml",
        policy_model=tiny.llama(vocab=tiny.BYTE_VOCAB),
        tokenizer=tokenizer,
        dataset=fit.rows,
        rewards=[lambda *, completions: [0] * len(completions)],
        optimizer={"_component_": "torch.optim.SGD", "lr": 1e-3},
        output_dir="fitted",
    )
    assert history("fitted")[0]["teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_each_run_logs_the_traceback_of_its_environment(fit, capsys):
    def environment(turn):
        if turn.index == 0:
            raise ValueError("out of order")

    for folder in ("first", "second"):
        fit(environment=environment, max_steps=1, output_dir=folder)
        assert capsys.readouterr().err.count("The environment raised") == 1


def test_a_reference_and_a_teacher_that_share_the_policys_weights_stay_as_they_were(fit):
    base = tiny.llama(vocab=tiny.BYTE_VOCAB)
    models = {"policy_model": base, "reference_model": base, "teacher_model": base}
    first, second = fit(**models, kl_coeff=0.1, max_steps=2, optimizer={"lr": 0.01}).metrics
    for name in ("kl", "teacher_kl"):
        assert abs(first[name]) < 1e-4
        assert abs(second[name]) > 1e-2


def test_value_lr_is_refused_beside_an_optimizer_that_is_built(fit):
    policy, critic = tiny.llama(vocab=tiny.BYTE_VOCAB), tiny.scalar("sequence", tiny.BYTE_VOCAB)
    optimizer = torch.optim.SGD([*policy.parameters(), *critic.parameters()], lr=0.1)
    with pytest.raises(ValueError, match="value_lr cannot change an optimizer"):
        fit("ppo", policy_model=policy, value_model=critic, optimizer=optimizer, value_lr=1e-3)

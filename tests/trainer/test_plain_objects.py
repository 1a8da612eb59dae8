"""A trainer is built from objects, with no config."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import rollout
from rollout.algorithms.grpo import GRPO, GRPOOptions
from rollout.data.examples import Example
from rollout.data.mix import Mix
from rollout.data.task import Task
from rollout.distributed.ranks import ALONE
from rollout.engine.options import Options
from rollout.engine.snapshot import collect
from rollout.environments.per_sample import Environments
from rollout.models.tokenizers import wrap_tokenizer
from rollout.rewards.calling import Reward
from rollout.rewards.conventions import ByName
from rollout.rewards.episodes import Episode
from rollout.trainer.collector import Collector
from rollout.trainer.experience import Experience
from rollout.trainer.export import Exporter
from rollout.trainer.folder import RunFolder
from rollout.trainer.learner import Learner
from rollout.trainer.loop import Trainer
from rollout.trainer.options import CollectOptions, TrainOptions
from rollout.trainer.updater import Updater
from tests import oracle, tiny

TEXTS = ["a word?", "a number:", "Now, both"]


def by_ids(*, completion_ids):
    return [float(sum(ids) % 5) for ids in completion_ids]


def test_it_trains_as_the_recipe_does(train, tokenizer):
    policy = tiny.llama(vocab=tiny.BYTE_VOCAB)
    first, in_recipe = copy.deepcopy(policy), copy.deepcopy(policy)
    sampling = Options(max_new_tokens=6, n=4, seed=7)
    engine = rollout.Engine(policy, tokenizer=tokenizer)
    task = Task(
        list(map(Example, TEXTS)), sampling, Environments(wrap_tokenizer(tokenizer), sampling)
    )
    rewards = [Reward("by_ids", ByName("the reward", by_ids))]
    collector = Collector(
        engine, Mix([task]).encoded(engine.session().checker), rewards, CollectOptions(batch_size=2)
    )
    algorithm = GRPO(policy, GRPOOptions(), max_new_tokens=6)
    updater = Updater(algorithm.models, partial(torch.optim.SGD, lr=0.1))
    trainer = Trainer(
        algorithm, collector, updater, TrainOptions(max_steps=3), RunFolder(Path("a"))
    )
    run = trainer.run(Exporter(tokenizer))

    sizes = {"max_generated_tokens": 6, "n": 4, "seed": 7, "batch_size": 2, "max_steps": 3}
    optimizer = {"_component_": torch.optim.SGD, "lr": 0.1}
    objects = {"policy_model": in_recipe, "tokenizer": tokenizer, "dataset": TEXTS}
    expected = rollout.fit("grpo", **objects, **sizes, rewards=[by_ids], optimizer=optimizer)
    assert [x["reward"] for x in run.metrics] == [x["reward"] for x in expected.metrics]
    torch.testing.assert_close(policy.state_dict(), in_recipe.state_dict(), atol=0, rtol=0)
    assert not torch.equal(policy.lm_head.weight, first.lm_head.weight)
    assert Path("a/policy/model.safetensors").exists()


def test_the_rows_of_an_episode_share_one_advantage():
    policy, prompts = tiny.llama(), tiny.prompts(4, 7, 3, 5, 6)
    plain = copy.deepcopy(policy)
    with rollout.Engine(policy).session() as session:
        ids = session.add(prompts, max_new_tokens=[3, 5, 2, 4, 6], stop_tokens=[], seed=0)
        while session.unfinished:
            session.step()
        rows = list(map(session.snapshot, ids))
    for row in rows:
        row.prompt_id = 0
    episodes = [Episode(Example(""), x) for x in (rows[:3], rows[3:4], rows[4:])]
    experience = Experience(episodes, collect(rows, rows[0].form, "cpu"), 0, [], {})
    experience.out.episode_index = torch.tensor([0, 0, 0, 1, 2])
    algorithm = GRPO(policy, GRPOOptions(), max_new_tokens=6)
    updater = Updater(algorithm.models, partial(torch.optim.SGD, lr=1))
    Learner(algorithm, updater, TrainOptions(), ALONE).learn(experience, [1, None, 3], 0, list)

    # The two episodes with a reward are compared, however many rows each has.
    size = 1 / (2**0.5 + 1e-4)
    assert [x.advantage for x in episodes] == pytest.approx([-size, 0, size])
    advantages = {0: -size, 1: -size, 2: -size, 4: size}
    terms = [
        x * oracle.logprobs(plain, prompts[i], rows[i].completion) for i, x in advantages.items()
    ]
    (-torch.cat(terms).mean()).backward()
    for ours, own in zip(policy.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours, own - own.grad, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_run_on_a_transformers_model_does_not_import_torchtune(folder, tmp_path):
    script = f"""
import sys
from rollout.config.command import main
small = "max_generated_tokens=4 dataset.limit=4 n=2 device=cpu"
training = f"{{small}} policy_model.name={folder} max_steps=1 batch_size=2 eval.holdout=1 "
training += "~rewards.0.model ~rewards.0.label rewards.0=rollout.rewards.overlong_penalty "
training += "rewards.0.max_completion_len=4 rewards.0.soft_punish_cache=2"
ppo = "policy_model=rollout.hub.transformers_model loss=null metric_logger=null"
for line in (
    f"generate --config transformers/generate {{small}} model.name={folder}",
    f"grpo --config smollm2/grpo {{training}} lora.rank=2 output_dir=grpo",
    f"ppo --config smollm2/ppo {{training}} {{ppo}}",
):
    main(["run", *line.split(" ")])
main(["export", "grpo", "exported"])
assert "torchtune" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert (tmp_path / "exported/model.safetensors").exists()

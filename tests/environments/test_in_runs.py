"""The recipes with an environment."""

import json
from pathlib import Path

import pytest
import torch
from rollout.recipes import generate

import rollout
from rollout.config import cli
from rollout.models.parsing import TurnParser
from rollout.models.tokenizers import wrap_tokenizer
from rollout.rewards import exact_answer
from rollout.rewards.episodes import Conversation, conversation_of
from rollout.trainer import experience
from tests import oracle, tiny
from tests.distributed import launch
from tests.recipes import toy
from tests.runs import SGD, assert_one_sgd_step, assert_same_run, history, rewards

ECHO = ["environment=tests.recipes.toy.echo", "max_generated_tokens=48", rewards("spy")]


@pytest.fixture
def generated(monkeypatch):
    """Each step's rows, with those whose environment failed."""
    results, real = [], experience.collect
    monkeypatch.setattr(experience, "collect", lambda *x: results.append(real(*x)) or results[-1])
    return results


def kept_rows(out, model):
    """Each one's prompt index, reward and oracle logprobs, at the sampled tokens alone."""
    for row, ids in enumerate(out.completions):
        prompt = out.tokens[row][out.attention_mask[row]].tolist()[: -len(ids)]
        logprobs = oracle.logprobs(model, prompt, ids)[out.response_mask[row, : len(ids)]]
        reward = 0.0 if out.finish_reasons[row] == "error" else float(sum(ids) % 5)
        yield int(out.prompt_index[row]), reward, logprobs


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_a_grpo_update_comes_from_the_sampled_tokens_and_a_failed_row_earns_nothing(
    train, generated, layout
):
    keys = ["n=4", "ppo_batch_size=null", "environment.fails_on=Now", f"engine.layout={layout}"]
    train("grpo", *SGD, *ECHO, *keys, "engine.max_cache_tokens=150")
    (out,), model, losses = generated, tiny.llama(vocab=tiny.BYTE_VOCAB), []
    rows = list(kept_rows(out, model))
    for index, reward, logprobs in rows:
        group = torch.tensor([other for each, other, _ in rows if each == index])
        advantage = (reward - group.mean()) / (group.std() + 1e-4)
        losses.append(-advantage * logprobs)
    assert_one_sgd_step({"policy": model}, torch.cat(losses).mean())
    (metrics,) = history()
    assert metrics["environment_errors"] == generated[0].finish_reasons.count("error") > 0
    assert metrics["response_length"] == pytest.approx(len(torch.cat(losses)) / len(rows))
    assert metrics["turns"] > 2
    assert abs(metrics["kl"]) < 1e-3
    assert "OSError: the tool is down" in train.capsys.readouterr().out


def test_a_ppo_reward_reaches_the_sampled_tokens_as_if_no_reply_lay_between(train, generated):
    keys = ["gamma=0.9", "lmbda=0.8", "ppo_batch_size=null", "ppo_epochs=1"]
    keys += ["policy_model=rollout.hub.transformers_model"]
    train("ppo", *SGD, *ECHO, *keys, "penalise_no_eos=false")
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    rows = list(kept_rows(generated[0], model))
    assert generated[0].lengths.sum() > 1.5 * sum(len(x) for *_, x in rows)
    # Values start at 0, so an advantage is the reward, discounted by the sampled tokens after it.
    advantages = torch.cat([r * 0.72 ** torch.arange(len(x)).flip(0) for _, r, x in rows])
    advantages = (advantages - advantages.mean()) / advantages.std()
    assert_one_sgd_step({"policy": model}, -(advantages * torch.cat([x for *_, x in rows])).mean())


def test_rewards_see_the_whole_conversation(train, tokenizer):
    train("grpo", *ECHO, "max_steps=1")
    (seen,) = toy.SEEN
    talks = [talk for talk in seen["conversations"] if len(talk) == 5]
    assert talks
    for talk in talks:
        assert [x["role"] for x in talk] == ["assistant", "tool", "assistant", "user", "assistant"]
        assert talk[3]["content"] == "?"
    for talk, letters, ids in zip(
        seen["conversations"], seen["letters"], seen["tokens"], strict=True
    ):
        assert letters.startswith(talk[1]["content"])
        assert talk[1]["content"] in tokenizer.decode(ids)


def test_the_last_message_is_cut_before_its_stop_string_as_the_text_is(tokenizer):
    script, seen = tiny.script(tokenizer.encode("a]]?Paris]]", add_special_tokens=False)), []
    processors = [script, lambda rows, logits: seen.extend(rows) or logits]
    options = {"stop_strings": ["]]"], "logits_processors": processors}
    options["environment"] = lambda turn: None if turn.number else "?"
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    rollout.generate(model, ["x"], tokenizer=tokenizer, max_new_tokens=20, **options)
    talk, _ = conversation_of(seen[0], TurnParser(wrap_tokenizer(tokenizer)), [])
    assert [message["content"] for message in talk] == ["a]]", "?", "Paris"]


def test_an_answer_counts_only_if_the_policy_gave_it():
    said = [("assistant", "calc[6*7]"), ("tool", "#### 42"), ("assistant", "So, yes.")]
    talk = Conversation({"role": role, "content": text} for role, text in said)
    assert exact_answer()(completions=["42"], conversations=[talk], answer=[42]) == [0]
    assert exact_answer()(completions=["42"], conversations=[list(talk)], answer=[42]) == [1]


def test_two_ranks_leave_out_the_same_rows_as_one(train):
    keys = [*ECHO, "environment.fails_on=Now", "max_steps=2", "optimizer.eps=1e-4"]
    launch.Ranks(2, launch.recipe, "ppo", train.arguments("ppo", *keys)).wait().require_success()
    train("ppo", *keys, "output_dir=alone")
    assert sum(row["environment_errors"] for row in history())
    assert_same_run("out", "alone")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["environment=tests.recipes.toy.nothing"], "environment._component_: cannot import"),
        ([*ECHO, "environment.fail_on=x"], "Did you mean environment.fails_on?"),
        (["environment=tests.recipes.toy.wanted"], "first argument is named turn"),
        ([*ECHO, "dataset.source=rollout://openings.txt"], "environment, there is no column"),
        (["max_turns=2"], "no effect with no environment"),
        ([*ECHO, "environment.turn=3"], "environment.turn comes from the run"),
        ([*ECHO, "max_turns=0"], "max_turns must be at least 1"),
        (
            ["environment=tests.recipes.toy.broken", "max_generated_tokens=60"],
            "the environment failed in all 8 samples: OSError: the tool is down",
        ),
    ],
)
def test_a_bad_environment_is_named(train, keys, message):
    assert message in train.fails("grpo", *keys)


def test_the_generate_recipe_stores_masks_and_errors(train, folder):
    keys = f"model.name={folder} dataset.source=data.jsonl dataset.chat=false output_dir=out n=3 "
    keys += "device=cpu environment.fails_on=Now stream=true --config=transformers/generate"
    stops = f"stop_token_ids={list(range(100, 140))}"
    cli.run(generate.generate, generate.Config, [*ECHO[:2], *keys.split(), stops])
    rows = list(map(json.loads, Path("out/rollouts.jsonl").read_text().splitlines()))
    assert {row["finish_reason"] for row in rows} >= {"stop", "error"}
    for row in rows:
        assert ("error" in row) == (row["finish_reason"] == "error")
        mask = row.get("response_mask", [True] * len(row["tokens"]))
        assert [x != 0 for x in row["logprobs"]] == mask
    assert "6 samples failed. The first: OSError" in train.capsys.readouterr().out

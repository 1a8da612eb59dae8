"""Tools, environments with a life cycle, and the decoding controls, as keys of the recipes."""

import asyncio
import json
import re
from pathlib import Path

import pytest

import rollout
from tests import tiny
from tests.engine.calls import add, call, qwen_turn, tokenizer_for
from tests.recipes import toy
from tests.runs import history, rewards

FACTORY = "environment_factory=tests.recipes.toy.Counting"


class Safe:
    """As one writes it for TRL."""

    def reset(self, **row):
        self.code, self.is_open = row.get("code", 7), False
        return "Open the safe."

    def step(self, code: int) -> str:
        """Try a code.

        Args:
            code: The guess.
        """
        self.is_open = code == self.code
        return "open" if self.is_open else "shut"

    def get_reward(self):
        return float(self.is_open)


class Idle:
    def reset(self, **_):
        return [{"role": "user", "content": "Rest."}]


def fit_scripted(turn, **keys):
    """One step, in which the policy makes the calls of ``turn`` and then ends."""
    tokenizer = tokenizer_for("qwen2_5")
    ids = tokenizer.encode(turn, add_special_tokens=False)

    def force(rows, logits):
        for line, row in zip(logits, rows, strict=True):
            line[tokenizer.eos_token_id if row.turn_number else ids[len(row.completion)]] = 1e4
        return logits

    keys |= {"policy_model": tiny.llama(vocab=len(tokenizer), context=2048), "tokenizer": tokenizer}
    keys |= {
        "optimizer": {"_component_": "torch.optim.SGD", "lr": 0.1},
        "logits_processors": [force],
    }
    options = {
        "max_steps": 1,
        "batch_size": 2,
        "n": 2,
        "max_generated_tokens": 400,
        "shuffle": False,
    }
    return rollout.fit("grpo", output_dir="out", **options, **keys).metrics[0]


def test_a_call_in_the_last_turn_reaches_the_rewards_as_a_call(train):
    seen = []

    def reward(completions):
        seen.extend(completions)
        return [0.0] * len(completions)

    rows, message = [{"prompt": [{"role": "user", "content": "?"}]}], call("add", a=1, b=2)
    fit_scripted(qwen_turn(message), dataset=rows, tools=[add], max_turns=1, rewards=[reward])
    assert seen == [[message]] * 4


def test_tools_are_called_and_rewards_see_the_calls_as_in_trl(train):
    seen = []

    def reward(completions, prompt_ids):
        seen.extend(zip(completions, prompt_ids, strict=True))
        return [0.0] * len(completions)

    rows = [{"prompt": [{"role": "user", "content": "2 + 3?"}]}]
    turn = qwen_turn(call("add", a=2, b=3), call("add"))
    metrics = fit_scripted(turn, dataset=rows, tools=[add], rewards=[reward])
    assert (metrics["tool_calls"], metrics["tool_error_rate"], metrics["turns"]) == (2, 0.5, 2)
    (request, result, _, answer), prompt = seen[0]
    assert request["tool_calls"][:1] == call("add", a=2, b=3)["tool_calls"]
    assert (result, answer["role"]) == (
        {"role": "tool", "name": "add", "content": "5"},
        "assistant",
    )
    assert "Add two numbers" in tokenizer_for("qwen2_5").decode(prompt)


@pytest.mark.parametrize("dataset", [None, [{"code": 7}, {"code": 8}]], ids=str)
def test_a_class_written_for_trl_runs_unchanged(train, dataset):
    def opened(environments, prompts):
        assert prompts[0] == [{"role": "user", "content": "Open the safe."}]
        return [2 * each.is_open for each in environments]

    keys = {"dataset": dataset} if dataset else {}
    turn = qwen_turn(call("step", code=1), call("step", code=7))
    metrics = fit_scripted(turn, environment_factory=Safe, rewards=[opened], **keys)
    share = 0.5 if dataset else 1
    assert (metrics["reward/Safe"], metrics["reward"]) == (share, 3 * share)


@pytest.mark.parametrize("column", ["environment", "Environment"])
def test_a_column_chooses_among_several_factories(train, column):
    rows = [{column: "safe"}, {column: "idle"}]
    factories = {"safe": Safe, "idle": Idle}
    metrics = fit_scripted(
        qwen_turn(call("step", code=7)), environment_factory=factories, dataset=rows
    )
    assert (metrics["reward"], metrics["reward/Safe"], metrics["tool_calls"]) == (1, 1, 0.5)
    assert metrics["unscored_samples"] > 0  # an idle one has no reward


@pytest.mark.parametrize("more", [[], ["partial_rollouts=true", "dynamic_sampling=true"]], ids=str)
def test_each_sample_has_its_own_object_and_each_is_closed(train, recipe, more):
    train(recipe, FACTORY, "rewards=null", "max_generated_tokens=30", "eval.holdout=1", *more)
    assert toy.SEEN.count("made") == toy.SEEN.count("closed") > 4 * 8
    assert max(row["reward/Counting"] for row in history()) > 1
    assert max(row["logprob_gap"] for row in history()) < 2e-4
    assert (
        len({re.search(r"Use (\w+)\.$", row["prompt"])[1] for row in history(name="samples")}) > 2
    )


def test_environments_are_closed_when_the_run_fails(train):
    message = train.fails("grpo", FACTORY, "environment_factory.fails_in=get_reward")
    assert "the reward Counting raised OSError: the server is down" in message
    assert toy.SEEN.count("made") == toy.SEEN.count("closed") > 8


def test_a_reset_that_raises_costs_only_its_sample(fit):
    calls, closed = iter(range(100)), []

    class Flaky:
        def reset(self):
            if next(calls) % 3 == 0:
                raise OSError("no sandbox")

        def close(self):
            closed.append(self)

    (metrics,) = fit(environment_factory=Flaky, max_steps=1, n=3).metrics
    assert (metrics["failed_samples"], len(closed)) == (4, 1 + 12)
    assert len(Path("fitted/samples.jsonl").read_text().splitlines()) == 8
    with pytest.raises(
        ValueError, match=r"4 of 12 samples.*row \d: the environment's reset raised"
    ):
        fit(environment_factory=Flaky, n=3, max_failed_share=0.25, output_dir="strict")


def test_no_close_comes_before_a_slow_reset_when_another_stops_the_run(train):
    events = []

    class Slow:
        async def reset(self, is_broken):
            if is_broken:
                return 7
            await asyncio.sleep(0.1)
            events.append("reset")

        def close(self):
            events.append("close")

    rows = [{"is_broken": True}, {"is_broken": False}]
    with pytest.raises(ValueError, match="row 1: the environment's reset must return"):
        fit_scripted("", environment_factory=Slow, dataset=rows, rewards=[toy.spy])
    assert events[1:] == ["reset"] * 2 + ["close"] * 4  # the first object only shows its tools


def test_a_datasets_own_schemas_join_the_functions(train):
    rows = [{"prompt": [{"role": "user", "content": "?"}], "tools": [{"name": "from_the_row"}]}]
    fit_scripted("<|im_end|>", dataset=rows, tools=[add], rewards=[toy.spy])
    prompt = tokenizer_for("qwen2_5").decode(toy.SEEN[-1]["ids"][0])
    assert "from_the_row" in prompt
    assert "Add two numbers" in prompt


def test_an_empty_template_file_is_refused(train):
    Path("empty.jinja").touch()
    assert "empty.jinja holds no Jinja" in train.fails("grpo", "chat_template=empty.jinja")


def ban_a(rows, logits, token):
    logits[:, token] = -1e4
    return logits


def test_decoding_controls_are_keys(run, tokenizer):
    node = f"{{_component_: {__name__}.ban_a, token: {tokenizer.convert_tokens_to_ids('a')}}}"
    keys = ["regex=[abc]{5}", "top_logprobs=2", "frequency_penalty=0.1", "stop_token_ids=null"]
    run(*keys, f"logits_processors=[{node}]")
    for row in map(json.loads, Path("out/rollouts.jsonl").read_text().splitlines()):
        assert re.fullmatch("[bc]{5}", row["completion"])
        assert [len(each) for each in row["top_tokens"] + row["top_logprobs"]] == [2] * 12


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["json_schema={type: word}"], "json_schema cannot be built"),
        (["tools=[tests.recipes.toy.broken]"], "tools has broken, which needs a type hint"),
        (["tools=tests.engine.calls.add"], "tools must be a list"),
        (["tools=[tests.engine.calls.add]"], "give a tool_parser"),
        (["chat_template=missing.jinja"], "chat_template is no template, and no file"),
        (
            ["tools=[tests.engine.calls.add]", "chat_template=rollout://tools.jinja"],
            "line 1: the prompt is plain text",
        ),
        ([FACTORY, "environment=tests.recipes.toy.echo"], "not both"),
        (
            ["environment_factory=tests.recipes.toy.Counting", "environment_factory.fail=1"],
            "fails_in?",
        ),
        (["environment_factory=argparse.Namespace"], "no reset method"),
    ],
)
def test_bad_keys_are_refused(train, keys, message):
    assert message in train.fails("grpo", rewards("spy"), *keys)

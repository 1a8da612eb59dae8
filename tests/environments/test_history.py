"""In a recipe, the policy sees what the chat template makes of its conversation."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import rollout
from rollout.trainer.learner import Learner
from tests import oracle, templates, tiny
from tests.distributed import launch
from tests.engine.calls import add
from tests.runs import assert_same_run, rewards
from tests.server.serving import CALL, QUESTION, THOUGHT, assert_exact, turns_of

AGAIN = {"role": "user", "content": "Again"}
TURNS = [
    f"{THOUGHT}{CALL}<|im_end|>",
    f"{THOUGHT}Five.<|im_end|>",
    f"{THOUGHT}Still five.<|im_end|>",
]


def again(turn):
    return AGAIN if turn.number < 2 else None


@pytest.fixture
def seen(monkeypatch):
    steps, learn = [], Learner.learn
    monkeypatch.setattr(
        Learner, "learn", lambda self, x, *rest: steps.append(x) or learn(self, x, *rest)
    )
    return steps


@pytest.mark.parametrize(("template", "rows"), [("qwen3", 2), ("qwen2_5", 1)])
def test_thinking_is_trained_on_only_where_a_server_would_show_it(fit, seen, template, rows):
    tokenizer, given = templates.tokenizer_for(template), []
    # Qwen2.5's template puts one newline before a call.
    turns = [x.replace("\n\n<tool", "\n<tool") if rows == 1 else x for x in TURNS]
    model = tiny.llama(vocab=len(tokenizer), context=4096)
    keys = {
        "policy_model": model,
        "tokenizer": tokenizer,
        "dataset": [QUESTION],
        "stop_token_ids": None,
    }
    keys |= {"logits_processors": [templates.scripted(tokenizer, *turns)], "optimizer": {"lr": 0.0}}

    def reward(*, conversations, response_masks):
        given.extend(zip(conversations, response_masks, strict=True))
        return [0.0] * len(conversations)

    fit(
        tools=[add],
        environment=again,
        rewards=[reward],
        batch_size=1,
        max_steps=1,
        max_generated_tokens=999,
        **keys,
    )
    out = seen[0].out
    assert out.episode_index.tolist() == [0] * rows + [1] * rows
    prompts, written = zip(*turns_of(out[:rows]), strict=True)
    assert list(map(tokenizer.decode, written)) == turns
    assert [tokenizer.decode(x).count("<think>") for x in prompts] == [0, 1, 0 if rows == 2 else 2]
    assert tokenizer.decode(prompts[2]).endswith(
        "Five.<|im_end|>\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n"
    )
    assert_exact(model, out)
    conversation, mask = given[0]
    assert [x["content"] for x in conversation] == ["", "5", "Five.", "Again", "Still five."]
    assert sum(mask) == sum(map(len, written))


def test_a_turn_has_its_message():
    tokenizer, turns = templates.tokenizer_for("qwen3"), []
    model = tiny.llama(vocab=len(tokenizer), context=4096)
    options = {
        "tools": [{"name": "add"}],
        "logits_processors": [templates.scripted(tokenizer, *TURNS)],
    }
    rollout.generate(
        model,
        [QUESTION],
        tokenizer=tokenizer,
        environment=turns.append,
        max_new_tokens=200,
        **options,
    )
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    said = {"role": "assistant", "content": "", "reasoning_content": THOUGHT.split("\n")[1]}
    assert [turn.message for turn in turns] == [said | {"tool_calls": [call]}]


# Its template shows only the first character of an earlier answer, so each turn starts a row.
FORGETFUL = (
    "{% for m in messages %}"
    "{{ m.content[:1] if m.role == 'assistant' else m.content }}</s>{% endfor %}"
)
KEYS = [
    "environment=tests.environments.test_history.again",
    "dataset.chat=true",
    "chat_template=t.jinja",
]
KEYS += ["max_generated_tokens=60", "max_steps=2", rewards("spy")]


@pytest.mark.parametrize("more", [[], ["partial_rollouts=true"]], ids=["whole", "partial"])
@pytest.mark.slow
def test_stages_and_partial_rollouts_follow_the_template_too(train, seen, tmp_path, more):
    (tmp_path / "t.jinja").write_text(FORGETFUL)
    train("grpo", *KEYS, *more, "output_dir=one")
    episodes = [episode for step in seen for episode in step.episodes]
    assert max(len(x.rows) for x in episodes) == 3
    assert all(len(x.whole.completion) <= 60 for x in episodes)
    arguments = train.arguments("grpo", *KEYS, *more, "pipeline_stages=2")
    launch.Ranks(2, launch.recipe, "grpo", arguments).wait().require_success()
    assert_same_run("out", "one")


def test_generate_writes_the_later_rows(run, tmp_path, folder):
    (tmp_path / "t.jinja").write_text(FORGETFUL)
    run(*KEYS[:4], "stream=true", "temperature=1")
    records = [json.loads(x) for x in (tmp_path / "out/rollouts.jsonl").read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(folder)
    later = [x for each in records for x in each.get("later_rows", ())]
    assert later
    for row in (x for x in later if "response_mask" not in x):
        expected = oracle.logprobs(model, row["prompt_tokens"], row["tokens"])
        torch.testing.assert_close(torch.tensor(row["logprobs"]), expected, atol=2e-4, rtol=0)

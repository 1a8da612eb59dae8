"""Rewards, environments and the table of samples get a turn as the policy meant it."""

import pytest

import rollout
from tests import tiny
from tests.runs import history
from tests.templates import scripted, tokenizer_for

CHAT = [{"role": "user", "content": "Which?"}]


def harmony(thought, answer):
    final = f"<|start|>assistant<|channel|>final<|message|>{answer}<|return|>"
    return f"<|channel|>analysis<|message|>{thought}<|end|>{final}"


@pytest.fixture
def write(fit):
    """One step, in which each sample is these turns. Returns the step's metrics."""

    def write(template, *turns, prompt=CHAT, **keys):
        tokenizer = tokenizer_for(template)
        defaults = {
            "policy_model": tiny.llama(vocab=len(tokenizer), context=2048),
            "dataset": [{"prompt": prompt, "answer": "18"}],
            "logits_processors": [scripted(tokenizer, *turns)],
            "max_generated_tokens": 300,
            "stop_token_ids": None,
        }
        return fit(tokenizer=tokenizer, max_steps=1, batch_size=1, **defaults | keys).metrics[0]

    return write


def test_a_reward_gets_the_content_with_the_reasoning_beside_it(write):
    seen = {}

    def ours(*, completions):
        seen["messages"] = completions[0]
        return [0] * len(completions)

    def verls(solution_str):
        seen["text"] = solution_str
        return 0

    write("gptoss", harmony("Rome or Oslo", "Oslo"), rewards=[ours, verls])
    message = {"role": "assistant", "content": "Oslo", "thinking": "Rome or Oslo"}
    assert seen == {"messages": [message], "text": "Oslo"}
    row = history("fitted", "samples")[0]
    assert (row["completion"], row["reasoning"]) == ("Oslo", "Rome or Oslo")


@pytest.mark.parametrize(
    ("template", "turn", "keys", "expected"),
    [
        ("gptoss", harmony("So", "-18"), {}, 0),
        ("qwen3", "<think>Perhaps \\boxed{18}? No.</think>It is 20.<|im_end|>", {}, 0),
        ("qwen3", "<think>Perhaps \\boxed{20}? No.</think>It is 18.<|im_end|>", {}, 1),
        ("qwen3_thinking_2507", "It is 18", {"max_generated_tokens": 8}, 0),
        ("qwen3", "It is 18", {"max_generated_tokens": 8, "prompt": "A: <think>\n"}, 0),
    ],
)
def test_the_answer_rewards_do_not_grade_thinking(write, template, turn, keys, expected):
    rewards = [rollout.rewards.exact_answer, rollout.rewards.math_answer]
    row = write(template, turn, rewards=rewards, **keys)
    assert (row["reward/exact_answer"], row["reward/math_answer"]) == (expected, expected)


def test_trls_format_reward_still_sees_the_thinking(write):
    from trl.rewards import think_format_reward

    turn = "<think>\nHm\n</think>\nOslo<|im_end|>"
    assert write("qwen3", turn, rewards=[think_format_reward])["reward"] == 1


def test_an_environment_gets_the_content_and_its_reply_is_not_counted_as_length(write):
    texts = []

    def environment(turn):
        texts.append(turn.text)
        return None if turn.number else {"role": "user", "content": "x" * 84}

    overlong = rollout.rewards.overlong_penalty(max_completion_len=100, soft_punish_cache=20)
    turns = harmony("a", "Oslo"), harmony("b", "Bern")
    assert write("gptoss", *turns, environment=environment, rewards=[overlong])["reward"] == 0
    assert set(texts) == {"Oslo", "Bern"}

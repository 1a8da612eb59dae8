"""Evaluations, the best checkpoint, what a run logs, and rewards in the generate recipe."""

import json
from itertools import combinations
from pathlib import Path
from statistics import fmean, pstdev

import pytest

from rollout.evaluation import pass_at_k
from tests import oracle, tiny
from tests.recipes import toy
from tests.runs import history, rewards

FIXTURES = Path(__file__).parents[1] / "fixtures"
ECHO = "environment=tests.recipes.toy.echo"


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def by_counting(outcomes, k):
    return fmean(any(chosen) for chosen in combinations(outcomes, k))


def test_pass_at_k_is_the_share_of_choices_that_pass():
    for passed in range(7):
        outcomes = [True] * passed + [False] * (6 - passed)
        for k in range(1, 7):
            assert pass_at_k(6, passed, k) == pytest.approx(by_counting(outcomes, k))


def test_an_evaluation_has_pass_at_k_for_each_reward(train, recipe, capsys):
    keys = "max_steps=0", "eval.holdout=3", "eval.n=6", "eval.pass_threshold=1"
    train(recipe, *keys, rewards("is_even", "spy"), "rewards.1.weight=0")
    (row,), (seen,) = history(name="eval"), toy.SEEN
    for suffix, passes in (("", lambda x: x[0] % 2 == 0), ("/spy", lambda x: sum(x) % 5 >= 1)):
        groups = [list(map(passes, seen["tokens"][i : i + 6])) for i in (0, 6, 12)]
        for k in (1, 2, 4, 6):
            assert row[f"pass@{k}{suffix}"] == pytest.approx(
                fmean(by_counting(x, k) for x in groups)
            )
    assert 0 < row["pass@1"] < row["pass@2"]
    assert f"reward/spy {row['reward/spy']:.3f}, pass@1" in capsys.readouterr().out
    assert not [*Path("out").glob("checkpoints/*"), *Path("out").glob("policy")]
    assert "eval.jsonl already holds results" in train.fails(recipe, *keys)
    assert "only evaluated" in train.fails(recipe, "resume_from_checkpoint=true")


def test_with_no_steps_and_nothing_held_out_the_dataset_is_evaluated_greedily(train):
    train("grpo", rewards("spy"), "max_steps=0", "eval.temperature=0")
    model, (seen,) = tiny.llama(vocab=tiny.BYTE_VOCAB), toy.SEEN
    assert len(seen["ids"]) == 6
    for prompt, tokens in zip(seen["ids"], seen["tokens"], strict=True):
        logits = oracle.logits(model, prompt + tokens)[len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == tokens


def test_a_checkpoint_can_be_evaluated_with_other_settings(train):
    train("grpo", rewards("spy"), "eval.holdout=2", "optimizer.lr=1e-2")
    keys = "resume_from_checkpoint=out", "output_dir=new", "max_steps=0", "eval.n=4"
    train("grpo", rewards("spy"), "eval.holdout=2", *keys)
    row = history("new", "eval")[-1]
    assert (row["step"], "pass@4" in row) == (4, True)
    assert abs(row["kl"]) > 0.01
    assert "a new output_dir" in train.fails("grpo", "max_steps=0", "resume_from_checkpoint=true")


def test_the_best_checkpoint_is_kept_through_a_resume(train, capsys):
    keys = "rewards=[{_component_: tests.runs.peaks_at_step_two}]", "keep_best=true"
    keys += "eval.holdout=2", "eval.every_n_steps=1", "save_every_n_steps=null"
    train("grpo", *keys)
    mistyped = "keep_best=rewrad", "max_steps=6", "resume_from_checkpoint=true"
    assert "no metric rewrad" in train.fails("grpo", *keys, *mistyped)
    train("grpo", *keys, "max_steps=6", "resume_from_checkpoint=true")
    kept = sorted(path.name for path in Path("out/checkpoints").iterdir())
    assert kept == ["step_000002", "step_000006"]
    assert "best checkpoint by reward is out/checkpoints/step_000002" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("keep_best=true", "keep_best needs prompts to evaluate on"),
        ("keep_best=accuracy eval.holdout=1", "has no metric accuracy. It has reward, "),
        ("eval.n=2 eval.temperature=0", "would be alike"),
        ("eval.n=2 eval.pass_at=[1,5]", "eval.pass_at has 5, and eval.n gives only 2"),
    ],
)
def test_bad_settings_are_named(train, keys, message):
    assert message in train.fails("grpo", *keys.split())


def test_a_step_describes_its_batch(train, recipe):
    keys = "max_steps=1", "ppo_epochs=3", "optimizer.lr=1e-2", "batch_size=8", "ppo_batch_size=8"
    train(recipe, rewards("spy", "is_even"), "rewards.0.weight=0", *keys)
    (row,), (seen,) = read("out/metrics.jsonl"), toy.SEEN
    scores = toy.is_even(completion_ids=seen["tokens"])
    assert row["reward_std"] == pytest.approx(pstdev(scores))
    assert (
        0
        < row["frac_reward_zero_std"]
        == fmean(scores[i] == scores[i + 1] for i in range(0, 16, 2))
    )
    assert row["max_response_length"] == max(map(len, seen["tokens"]))
    assert min(row["clip_fraction_low"], row["clip_fraction_high"]) > 0
    assert row["clip_fraction"] == pytest.approx(
        row["clip_fraction_low"] + row["clip_fraction_high"]
    )
    assert 0.1 < row["peak_memory_gb"] < 100


def test_a_step_whose_groups_are_all_tied_says_so(train, capsys):
    train("grpo", rewards("trouble"), "max_steps=2")
    printed = capsys.readouterr().out
    assert printed.count("has no signal to learn from: every reward was 0") == 1
    assert "2 of the 2 steps had no signal" in printed
    train("grpo", "max_steps=2", "output_dir=varied")
    assert "no signal" not in capsys.readouterr().out


def test_samples_go_to_a_file_and_now_and_then_to_the_terminal(train, capsys):
    keys = "scale_advantages=false", "log_samples_every_n_steps=3", "shuffle=false"
    train("grpo", rewards("wanted", "spy"), *keys)
    rows, printed = read("out/samples.jsonl"), capsys.readouterr().out
    assert [row["step"] for row in rows] == [1] * 8 + [3] * 8 + [4] * 8
    first, second = rows[:2]
    assert first["reward"] == pytest.approx(first["reward/wanted"] + first["reward/spy"])
    assert first["advantage"] == pytest.approx((first["reward"] - second["reward"]) / 2)
    assert first["answer"].startswith("abc")
    assert "Step 3\nPrompt:" in printed
    assert "Step 2\nPrompt:" not in printed
    for row in read(FIXTURES / "samples-v1/samples.jsonl"):
        assert row.keys() <= first.keys()
        assert row["version"] == first["version"]


def test_a_sample_with_several_turns_keeps_its_marks(train):
    train("grpo", ECHO, "max_steps=1", "max_generated_tokens=60", "dataset.chat=true")
    assert any("user: ?</s>assistant: " in row["completion"] for row in read("out/samples.jsonl"))


@pytest.fixture
def questions(arguments):
    rows = [{"prompt": f"Question {i}", "letters": "abc", "id": f"00{i}"} for i in range(11)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "dataset.source=rows.jsonl", "n=4", rewards("is_even", "wanted"), "rewards.1.weight=0"


def test_generate_rewards_its_samples_and_keeps_the_columns(run, questions, capsys):
    run(*questions)
    rows, summary = read("out/rollouts.jsonl"), json.loads(Path("out/summary.json").read_text())
    assert [row["reward"] for row in rows] == [row["tokens"][0] % 2 == 0 for row in rows]
    assert rows[5]["columns"] == {"letters": "abc", "id": "001"}
    assert summary["reward/wanted"] == pytest.approx(fmean(x["rewards"]["wanted"] for x in rows))
    groups = [[row["reward"] for row in rows[i : i + 4]] for i in range(0, 44, 4)]
    assert summary["pass@2"] == pytest.approx(fmean(by_counting(x, 2) for x in groups))
    assert f"pass@4: {summary['pass@4']:.4f}" in capsys.readouterr().out
    pinned = json.loads((FIXTURES / "summary-v1/summary.json").read_text())
    assert pinned.keys() <= summary.keys()
    assert pinned["version"] == summary["version"]


def test_a_resumed_generation_sums_up_all_of_its_rows(run, questions):
    run(*questions, "output_dir=whole", "best_of_n=true")
    run(*questions)
    file = Path("out/rollouts.jsonl")
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:6]))
    run(*questions, "resume_from_checkpoint=true", "best_of_n=true")
    for name in ("summary.json", "best.jsonl"):
        assert Path("out", name).read_text() == Path("whole", name).read_text()


def test_the_best_of_n_is_a_chat_dataset(run, questions):
    from datasets import load_dataset
    from trl.data_utils import is_conversational

    run(*questions, "best_of_n=true", "best_min_reward=1", "dataset.system_prompt=Be brief", "n=2")
    rows, chats = read("out/rollouts.jsonl"), read("out/best.jsonl")
    solved = sorted({row["prompt_index"] for row in rows if row["reward"]})
    assert [chat["prompt_index"] for chat in chats] == solved
    assert 0 < len(solved) < 11
    for chat in chats:
        system, user, reply = chat["messages"]
        assert (system["content"], user["content"]) == (
            "Be brief",
            f"Question {chat['prompt_index']}",
        )
        passing = [x for x in rows if x["prompt_index"] == chat["prompt_index"] and x["reward"]]
        assert reply in [{"role": "assistant", "content": x["completion"]} for x in passing]
    assert is_conversational(
        load_dataset("json", data_files="out/best.jsonl", cache_dir="c")["train"][0]
    )
    for row in read(FIXTURES / "summary-v1/best.jsonl"):
        assert row.keys() <= chats[0].keys()
        assert row["version"] == chats[0]["version"]


def test_generate_gives_rewards_the_conversations_and_fails_a_broken_sample(run, questions):
    keys = ECHO, "environment.fails_on=tion", "max_generated_tokens=80", rewards("turns")
    run(*questions, *keys, "pass_threshold=0", "best_of_n=true")
    rows = read("out/rollouts.jsonl")
    assert [row["reward"] is None for row in rows] == ["error" in row for row in rows]
    summary = json.loads(Path("out/summary.json").read_text())
    assert 0 < summary["pass@1"] == pytest.approx(fmean("error" not in row for row in rows))
    assert summary["pass@1"] < 1
    assert any("tool" in [x["role"] for x in chat["messages"]] for chat in read("out/best.jsonl"))


def test_generate_names_bad_settings(fails):
    assert "need rewards" in fails("best_of_n=true")
    assert "there is no column 'letters'" in fails(rewards("wanted"))
    assert "max_completion_length is TRL's" in fails("max_completion_length=4")


def test_an_evaluation_on_the_training_prompts_is_refused(train):
    assert "a file has no splits" in train.fails("grpo", "eval.split=test", "dataset.limit=2")
    assert "also held out" in train.fails("grpo", "eval.source=./data.jsonl", "dataset.limit=2")

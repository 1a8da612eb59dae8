"""Odd input costs little, and gets a message that names it."""

import json
import re
import resource
import signal
from pathlib import Path

import pytest

from rollout.data import tables
from tests.distributed import launch
from tests.recipes import toy
from tests.recipes.conftest import rewards


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "line",
    [
        "[" * 100_000,
        f'{{"prompt": "a", "deep": {nested(600)}}}',
        f'{{"prompt": "a", "tools": "{nested(600)}"}}',
    ],
    ids=["brackets", "cell", "json-in-a-cell"],
)
def test_a_row_nested_too_deep_is_one_line_with_its_place(train, line):
    Path("deep.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n')
    message = train.fails("grpo", "dataset.source=deep.jsonl", rewards("spy"))
    assert re.fullmatch("error: deep.jsonl, line 2: .* nested more than 100 levels deep", message)


def test_a_row_at_the_limit_of_nesting_reaches_its_reward(train):
    Path("deep.jsonl").write_text(f'{{"prompt": "a", "deep": {nested(100)}}}')
    train("grpo", "dataset.source=deep.jsonl", rewards("spy"), "max_steps=1")
    assert toy.SEEN[0]["deep"] == [json.loads(nested(100))] * 8


def test_a_config_nested_too_deep_is_one_line_with_its_place(run, fails, capsys):
    Path("deep.yaml").write_text(f"n: 1\nstop_strings: {nested(5000)}")
    with pytest.raises(SystemExit):
        run(config="deep.yaml")
    assert (
        capsys.readouterr().err
        == "error: deep.yaml, line 2: it is nested more than 32 levels deep\n"
    )
    for override in (f"stop_strings={nested(5000)}", "model" + ".a" * 5000 + "=1"):
        assert re.fullmatch("error: config key .{,100} more than 32 levels deep", fails(override))


def test_a_huge_csv_line_is_refused_unparsed(fails, monkeypatch):
    Path("huge.csv").write_text("prompt\nshort\n" + "word " * 10**7)
    monkeypatch.setattr(tables.csv, "reader", None)
    assert re.search(
        "huge.csv, line 3 has 50,000,000 .* 33,554,432", fails("dataset.source=huge.csv")
    )


def test_a_line_end_inside_a_quoted_csv_cell_stays(run):
    Path("ends.csv").write_bytes(b'prompt,other\r\n"a\r\nb\rc\nd",1\r\ne,2\r\n')
    run("dataset.source=ends.csv", "n=1")
    lines = Path("out/rollouts.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == ["a\r\nb\rc\nd", "e"]


def test_an_absurd_lora_rank_is_refused_by_name(train):
    assert re.search(r"lora.rank \(10+\) needs over", train.fails("grpo", f"lora.rank={10**9}"))


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "\n \n"), ("a.csv", "prompt\n"), ("a.json", "[]")]
)
def test_an_empty_prompt_file_is_an_error(fails, name, content):
    Path(name).write_text(content)
    assert f"{name} holds no prompts" in fails(f"dataset.source={name}")
    assert not Path("out").exists()


def with_small_files(size, recipe, keys):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    launch.recipe(recipe, keys)


def test_a_write_that_fails_names_the_file_and_how_to_resume(arguments, run, train):
    keys = ["--config", "smollm2/generate", *arguments, "n=20"]
    training = train.arguments("grpo", "output_dir=trained")
    # Under the limit, a kernel that is compiled for the first time could not be cached.
    run("n=20", "output_dir=warm")
    train("grpo", "output_dir=warm_training")
    for recipe, own, path in [
        ("generate", keys, "out/rollouts.jsonl"),
        ("grpo", training, "trained/checkpoints/step_000004"),
    ]:
        (output,) = launch.Ranks(1, with_small_files, 30_000, recipe, own).wait().outputs
        assert re.search(f"cannot write {path}: .*too large.*resume_from_checkpoint=true", output)
    run("n=20", "resume_from_checkpoint=true")
    assert len(Path("out/rollouts.jsonl").read_text().splitlines()) == 100


def test_all_mistyped_keys_are_named_at_once(train, capsys):
    keys = ["temprature", "dataset.colum", "optimizer.lrr", "optimizer.ep", "rewards.0.wieght"]
    with pytest.raises(SystemExit):
        train("grpo", *(f"{key}=1" for key in keys))
    assert sorted(re.findall(r"unknown config key (\S+)\. ", capsys.readouterr().err)) == sorted(
        keys
    )


@pytest.mark.parametrize(
    ("key", "typed", "quoted", "meant"),
    [
        ("negative_prompts", "???", r"\???", "???"),
        ("negative_prompts", "${a}", r"\${a}", "${a}"),
        ("stop_strings", '["???"]', r"['\???']", ["???"]),
        ("stop_strings", '["${"]', r"['\${']", ["${"]),
    ],
)
def test_text_that_omegaconf_reserves_gets_advice_that_works(run, fails, key, typed, quoted, meant):
    from rollout.recipes.generate import Config

    from rollout.config.reading import load_config

    message = fails(f"{key}={typed}", "guidance_scale=2")
    assert re.search(rf"config key {key}.* write \\(\?\?\?|\$\{{) ", message)
    run(f"{key}={quoted}", "guidance_scale=2")
    config = load_config(Config, "out/config.yaml", [])
    assert (vars(config.sampling) | vars(config))[key] == meant
    run(f"{key}={quoted}", "guidance_scale=2", "resume_from_checkpoint=true")


def test_spaces_and_joiners_are_shown_and_control_codes_are_spelled_out(run, capsys):
    harmless = "a\xa0b \u0645\u06cc\u200c\u0631\u0648\u0645 \U0001f469\u200d\U0001f4bb"
    Path("prompts.txt").write_text(f"{harmless}\x1b[2J\x9b\u202e\\xa0", encoding="utf-8")
    run()
    assert harmless + r"\x1b[2J\x9b\u202e\xa0" in capsys.readouterr().out
    log = next(Path("out/logs").glob("*.txt")).read_text(encoding="utf-8")
    assert harmless + r"\x1b[2J\x9b\u202e\\xa0" in log


def test_a_resume_refuses_rows_whose_prompts_are_now_encoded_otherwise(run, fails):
    def write(template):
        row = {
            "prompt": "Hi",
            "chat_template_kwargs": {"chat_template": template + "{{ messages[0].content }}"},
        }
        Path("rows.jsonl").write_text(json.dumps(row))
        return "dataset.source=rows.jsonl", "dataset.chat=true"

    run(*write("one"))
    assert "line 1 has other tokens now" in fails(*write("two"), "resume_from_checkpoint=true")

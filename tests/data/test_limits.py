"""A file that is empty, huge or nested too deep gets a message that names it."""

import json
import re
from pathlib import Path

import pytest

from rollout.data import tables
from tests.recipes import toy
from tests.runs import rewards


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


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "\n \n"), ("a.csv", "prompt\n"), ("a.json", "[]")]
)
def test_an_empty_prompt_file_is_an_error(fails, name, content):
    Path(name).write_text(content)
    assert f"{name} holds no prompts" in fails(f"dataset.source={name}")
    assert not Path("out").exists()

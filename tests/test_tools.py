import json
import re
from pathlib import Path

import pytest

from rollout import Turn
from rollout.tools import calculator

ROOT = Path(__file__).parents[1]


def say(text, number=0):
    return Turn(0, 0, number, [], text)


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("So calc[12 * (3 + 4)", " = 84"),
        ("calc[ -7 - 0.1 - 0.9", " = -8"),
        ("calc[2000001/-2", " = -1000000.5"),
        ("calc[1/3", " = 0.333333"),
        ("calc[2*2] = 4, and calc[4*4", " = 16"),
        ("calc[2*2] = 4", None),
        ("no call", None),
    ],
)
def test_the_calculator_answers_the_last_open_call(text, reply):
    assert calculator(say(text)) == reply


@pytest.mark.parametrize(
    "call", ["", "1/0", "9**9**9", "1//2", "abs(1)", "1(2)", "()", "...", "1 2", "1e999", "9" * 201]
)
def test_the_calculator_computes_nothing_but_four_operations(call):
    assert calculator(say(f"calc[{call}")) == " = error"


def test_each_bundled_answer_is_a_sum_difference_or_product_of_its_question():
    rows = list(map(json.loads, (ROOT / "configs/arithmetic.jsonl").read_text().splitlines()))
    assert len({row["prompt"] for row in rows}) == len(rows)
    for row in rows:
        a, b = map(int, re.findall(r"\d+", row["prompt"].rpartition("Q:")[2]))
        assert row["answer"] in (a + b, a - b, a * b)


def test_the_manuals_environment_plays_its_game():
    code = re.search(r"```python\n(# guessing.*?)```", (ROOT / "docs/tools.md").read_text(), re.S)[
        1
    ]
    assert len(code.splitlines()) <= 20
    exec(code, names := {})
    assert "higher" in names["hint"](say("I guess 3"), secret="7")[0]["content"]
    assert names["hint"](say("7!"), secret="7") is None
    talks = [[{"content": "3"}, {"content": "Go higher."}, {"content": x}] for x in "76"]
    assert names["found"](conversations=talks, secret=["7", "7"]) == [1, 0]

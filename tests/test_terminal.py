"""The user's text is shown as text, on the terminal and in logs."""

import json
import re
from pathlib import Path

import pytest


def test_spaces_and_joiners_are_shown_and_control_codes_are_spelled_out(run, capsys):
    harmless = "a\xa0b \u0645\u06cc\u200c\u0631\u0648\u0645 \U0001f469\u200d\U0001f4bb"
    Path("prompts.txt").write_text(f"{harmless}\x1b[2J\x9b\u202e\\xa0", encoding="utf-8")
    run()
    assert harmless + r"\x1b[2J\x9b\u202e\xa0" in capsys.readouterr().out
    log = next(Path("out/logs").glob("*.txt")).read_text(encoding="utf-8")
    assert harmless + r"\x1b[2J\x9b\u202e\\xa0" in log


HOSTILE = "\x1b[2J\x1b]0;title\x07\r\x9b\N{RIGHT-TO-LEFT OVERRIDE}<img src=x>"


def hostile_tool(turn):
    if turn.index % 2:
        raise OSError(HOSTILE)
    return None if turn.number else HOSTILE


def hostile_reward(*, completions):
    raise RuntimeError(HOSTILE)


@pytest.mark.parametrize("logger", ["StdoutLogger", "DiskLogger"])
def test_no_text_reaches_the_terminal_or_a_log_as_a_control_code(train, logger, capsys):
    Path("data.jsonl").write_text("\n".join(json.dumps(HOSTILE + x) for x in "abcde"))
    keys = [f"metric_logger=torchtune.training.metric_logging.{logger}", "max_steps=1"]
    keys += [f"environment={__name__}.hostile_tool", "max_generated_tokens=50", "eval.holdout=1"]
    train("grpo", *keys, r'rewards.0.name="\e[2J"')
    shown = "".join(capsys.readouterr())
    shown += train.fails("grpo", "output_dir=new", f"rewards.0={__name__}.hostile_reward")
    shown += "".join(path.read_text() for path in Path("out/logs").glob("*.txt"))
    assert shown.count(r"\x1b]0;title\x07\r") > 4
    lines = re.split(r"[\r\n\t]|\x1b\[A", shown)  # progress bars move the cursor
    assert [line for line in lines if not line.isprintable()] == []


def test_a_table_holds_markup_as_text(train):
    Path("data.jsonl").write_text(json.dumps(HOSTILE))
    logger = "metric_logger=torchtune.training.metric_logging.WandBLogger"
    train("grpo", "max_steps=1", logger, "metric_logger.mode=offline")
    (path,) = Path("out/logs").glob("wandb/offline-run-*/files/media/*/*")
    table = json.loads(path.read_text())
    assert {row[table["columns"].index("prompt")] for row in table["data"]} == {HOSTILE}
    assert all(isinstance(cell, str | float | int) for row in table["data"] for cell in row)

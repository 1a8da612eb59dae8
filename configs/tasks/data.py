"""The rows of the bundled tasks. They show that an evaluation runs, and measure little."""

from itertools import permutations
from pathlib import Path
from typing import Any

from datasets import Dataset


def pairs(**_: Any) -> dict[str, Dataset]:
    rows = [{"a": a, "b": b} for a, b in permutations((2, 3, 5, 8, 11, 14, 20), 2)]
    return {"train": Dataset.from_list(rows[::4]), "test": Dataset.from_list(rows[1::2])}


def prompts(**_: Any) -> dict[str, Dataset]:
    lines = (Path(__file__).parents[1] / "prompts.txt").read_text(encoding="utf-8").splitlines()
    return {"test": Dataset.from_dict({"text": lines})}

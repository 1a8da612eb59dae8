"""The manual's pages, and their blocks of code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT[page], re.DOTALL)

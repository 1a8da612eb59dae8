"""The manual's Python runs, its links lead somewhere, and it names every key."""

import re
from pathlib import Path

import pytest
import torch

import rollout
from tests import tiny
from tests.test_surface import RECIPES, config_keys

pytest.importorskip("torchtune")
ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT[page], re.DOTALL)


def test_the_readmes_example_runs():
    (code,), names = blocks("README.md", "python"), {}
    assert len(code.strip().splitlines()) <= 10
    exec(code, names)
    out = names["out"]
    assert all(out.texts)
    assert (names["logprobs"] - out.logprobs).abs().max() < 2e-4 / out.temperature


@pytest.mark.parametrize("page", [x for x in list(PAGES)[1:] if blocks(x, "python")])
def test_a_pages_python_runs(page, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {
        "rollout": rollout,
        "torch": torch,
        "model": tiny.llama(vocab=tiny.BYTE_VOCAB),
        "value_model": tiny.scalar("sequence", tiny.BYTE_VOCAB),
        "tokenizer": tokenizer,
        "prompts": tiny.prompts(7, 2),
        "negatives": tiny.prompts(1, 3),
    }
    for code in blocks(page, "python"):
        exec(code, names)


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, x) for page in PAGES for x in re.findall(r"\]\(([^)]+)\)", TEXT[page])]
    assert all(("README.md", f"docs/{page}") in links for page in list(PAGES)[1:])
    for page, link in links:
        target, _, anchor = link.partition("#")
        path = PAGES[page].parent / (target or page)
        assert path.exists(), (page, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", TEXT[path.name], re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert anchor in anchors, (page, link)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_config_key_is_in_the_manual(recipe):
    manual = "".join(TEXT.values())
    assert [key for key in config_keys(recipe) if not re.search(f"`{key}[`:]", manual)] == []


def test_the_table_of_other_libraries_keys_is_that_of_the_messages():
    from rollout.config.foreign_keys import TRANSLATIONS

    rows = {
        line.split("`")[1]: line for line in TEXT["moving.md"].splitlines() if line[:3] == "| `"
    }
    assert list(rows) == [each.ours for each in TRANSLATIONS]
    known = {key.partition(".")[0] for recipe in RECIPES for key in config_keys(recipe)}
    for ours, trl, verl, note in TRANSLATIONS:
        assert ours.partition(".")[0] in known
        short = [key.removeprefix("actor_rollout_ref.") for key in verl]
        assert re.findall("`(.*?)`", rows[ours]) == [ours, *trl, *short]
        assert note in rows[ours]

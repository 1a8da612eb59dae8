"""The manual's Python runs, its links lead somewhere, and it names every key."""

import re
from pathlib import Path

import pytest
import torch
from rollout.recipes import grpo, ppo

import rollout
from rollout.config.reading import load_config
from tests import tiny, tiny_vision
from tests.config_keys import config_keys
from tests.config_keys import page as keys_page
from tests.pages import PAGES, TEXT, blocks

pytest.importorskip("torchtune")


def test_the_readmes_example_runs():
    code, names = blocks("README.md", "python")[-1], {}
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
    if page == "images.md":
        names["model"], names["processor"] = tiny_vision.build("idefics3")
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


def test_the_page_of_keys_is_what_the_schema_gives():
    assert TEXT["keys.md"] == keys_page(), "run python -m tests.config_keys"


@pytest.mark.slow
def test_each_key_in_the_table_of_other_libraries_keys_is_refused_with_our_name_for_it():
    table = (Path(__file__).parents[1] / "configs/foreign_keys.md").read_text()
    rows = [line.split("|")[1:4] for line in table.splitlines() if line[:3] == "| `"]
    assert len(rows) > 40
    for ours, trl, verl in ([re.findall("`(.*?)`", cell) for cell in row] for row in rows):
        recipe = ppo if ours[0] in config_keys("ppo") else grpo
        in_worker = ("actor.", "rollout.", "model.")
        for key in trl + [f"actor_rollout_ref.{x}" if x.startswith(in_worker) else x for x in verl]:
            with pytest.raises(ValueError, match=rf"{key} is (TRL|verl)'s. Here, use {ours[0]}\."):
                load_config(recipe.Config, f"smollm2/{recipe.Config.recipe}", [f"{key}=1"])

"""The manual's examples run, its commands' configs are valid, and its links lead somewhere."""

import re
import shlex
from importlib import import_module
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


def commands():
    for page in PAGES:
        for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
            if re.search(
                r"(rollout/recipes/|rollout run .*)\w+ --config (?!NAME|mistral|grpo)", line
            ):
                yield page, shlex.split(line, comments=True)


@pytest.mark.parametrize(("page", "words"), list(commands()))
def test_a_commands_config_is_valid(page, words, tmp_path, monkeypatch):
    from rollout.app.config.loading import load_config

    for code in blocks(page, "python"):
        if file := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file[1]).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "2" if "--nproc_per_node" in words else "1")
    recipe, _, name, *overrides = words[words.index("--config") - 1 :]
    module = import_module("rollout.recipes." + recipe.rpartition("/")[2])
    config = load_config(module.Config, name, overrides)
    assert recipe.endswith(config.recipe)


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
    from rollout.app.config.foreign_keys import TRANSLATIONS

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


def test_the_walk_through_runs_from_its_data_to_its_export(tokenizer, tmp_path, monkeypatch):
    from rollout.recipes import grpo
    from transformers import pipeline

    from rollout.app import cli

    monkeypatch.chdir(tmp_path)
    exec(blocks("gsm8k.md", "python")[0], {})
    tiny.llama(vocab=tiny.BYTE_VOCAB, context=256).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    (words,) = [words for page, words in commands() if page == "gsm8k.md"]
    small = ["policy_model.name=tiny", "max_generated_tokens=4", "max_steps=1", "n=2", "device=cpu"]
    cli.run(grpo.grpo, grpo.Config, [*words[words.index("--config") :], *small])
    chat = pipeline("text-generation", "outputs/gsm8k/policy")
    (reply,) = chat([{"role": "user", "content": "Hi"}], max_new_tokens=2)
    assert reply["generated_text"][-1]["role"] == "assistant"

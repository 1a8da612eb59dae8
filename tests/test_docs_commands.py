"""The manual's commands and YAML run, shortened, with tiny models under the real ones' names."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from transformers import pipeline

from rollout.config import command
from tests import marks, tiny, tiny_vision
from tests.distributed import launch
from tests.pages import PAGES, blocks
from tests.rewards.judges import judging
from tests.runs import history, rewards
from tests.saved_models import save_classifier

pytestmark = pytest.mark.slow

POLICIES = [f"HuggingFaceTB/SmolLM2-{x}" for x in ("135M", "135M-Instruct", "360M-Instruct")]
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# tests/test_examples.py runs the examples. The Mistral config needs a GPU.
RECIPE_COMMAND = re.compile(r"(rollout run|tune run.* rollout/recipes/).* --config (?!mistral)")


def lines_of(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


def commands():
    return [(page, x) for page in PAGES for x in lines_of(page) if RECIPE_COMMAND.match(x)]


@pytest.fixture(scope="module")
def models(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models")
    tiny.llama(vocab=tiny.BYTE_VOCAB, width=64, context=4096).save_pretrained(folder / "policy")
    tokenizer.save_pretrained(folder / "policy")
    save_classifier(folder / "classifier", tokenizer, id2label={0: "negative", 1: "positive"})
    for part in tiny_vision.build("idefics3"):
        part.save_pretrained(folder / "sees")
    return folder


@pytest.fixture
def follow(models, tmp_path, monkeypatch):
    """Gives the working folder the files that a reader of the page would have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    launch.skip_curves(monkeypatch)
    for name in [*POLICIES, "distilbert/distilgpt2", CLASSIFIER]:  # a folder wins over the hub
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(models / ("classifier" if name == CLASSIFIER else "policy"))
    Path("HuggingFaceTB/SmolVLM-256M-Instruct").symlink_to(models / "sees")
    row = {"prompt": [{"role": "user", "content": "2 + 2?"}], "answer": "4"}
    chats = [row | {"reward_model": {"ground_truth": "4"}}]
    Dataset.from_list(chats).to_parquet("chats.parquet")

    def follow(page):
        monkeypatch.delitem(sys.modules, "my_agent", raising=False)  # two pages have one
        for code in blocks(page, "python"):
            if file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code)
            elif "to_parquet" in code:
                exec(code, {})
        for line in lines_of(page):
            if line.startswith("printf"):
                subprocess.run(line, shell=True, check=True)
            elif line.startswith("rollout cp"):
                command.main(shlex.split(line, comments=True)[1:])

    return follow


def shortened(recipe, keys):
    if recipe == "eleuther_eval":
        return ["limit=1", "gen_kwargs.max_gen_toks=2"]
    if recipe == "generate":
        return ["max_generated_tokens=4", "dataset.limit=2"]
    short = ["max_generated_tokens=4", "batch_size=2", "ppo_batch_size=null", "eval.limit=1"]
    if "dynamic_sampling=true" in keys:  # a random model's answers would all be equally wrong
        short.append(rewards("noisy"))
    return short if "max_steps=0" in keys else [*short, "max_steps=1"]


@pytest.mark.parametrize(
    ("page", "line"), [marks.slow(*x) if x[0] == "scaling.md" else x for x in commands()]
)
def test_a_command_runs(page, line, follow):
    follow(page)
    words = shlex.split(line, comments=True)
    recipe, *arguments = words[words.index("--config") - 1 :]
    recipe = recipe.rpartition("/")[2]
    arguments += [*shortened(recipe, arguments), "device=cpu", "output_dir=out"]
    if "--nproc_per_node" in words:
        launch.Ranks(2, launch.recipe, recipe, arguments).wait().require_success()
    else:
        command.main(["run", recipe, *arguments])
    results = {"generate": "rollouts.jsonl", "eleuther_eval": "results.json"}
    training_result = "eval.jsonl" if "max_steps=0" in words else "policy/config.json"
    assert Path("out", results.get(recipe, training_result)).read_text()


@pytest.mark.parametrize(
    "page",
    [
        marks.slow(x) if x == "waiting.md" else x
        for x in PAGES
        if blocks(x, "yaml") and x != "mixes.md"
    ],
)
def test_a_pages_yaml_runs_in_a_config(page, follow):
    follow(page)
    command.main(["cp", "smollm2/grpo"])
    config = yaml.safe_load(Path("grpo.yaml").read_text())
    text, *_ = blocks(page, "yaml")
    Path("grpo.yaml").write_text(yaml.safe_dump(config | yaml.safe_load(text)))
    keys = ["dataset.source=chats.parquet", "eval.holdout=0", "n=2", "device=cpu", "output_dir=out"]
    command.main(["run", "grpo", "--config", "grpo.yaml", *shortened("grpo", keys), *keys])
    names = [key for key in history()[0] if re.fullmatch("reward/[^/]*", key)]
    assert len(names) == text.count("_component_")


def test_the_mix_and_the_judge_of_the_manual_run(follow):
    Path("my_agent.py").write_text("from tests.recipes.agents import talk as solve")
    sys.modules.pop("my_agent", None)  # another page has one
    Path("chats.parquet").rename("math.parquet")
    for name in ("puzzles", "new_puzzles", "aime"):
        Path(f"{name}.jsonl").write_text(f'{{"prompt": "Of {name}", "answer": "4"}}')
    command.main(["cp", "smollm2/grpo"])
    config = yaml.safe_load(Path("grpo.yaml").read_text()) | yaml.safe_load(
        *blocks("mixes.md", "yaml")
    )
    (judge,) = yaml.safe_load(blocks("rewards.md", "yaml")[1])["rewards"]
    keys = ["n=2", "batch_size=4", "output_dir=out", "eval.datasets.aime.max_generated_tokens=5"]
    with judging() as server:
        config["datasets"]["math"]["rewards"].append(judge | {"base_url": server.url})
        Path("grpo.yaml").write_text(yaml.safe_dump(config))
        command.main(
            [
                "run",
                "grpo",
                "--config",
                "grpo.yaml",
                *shortened("grpo", keys),
                *keys,
                "eval.holdout=0",
            ]
        )
    sys.modules.pop("my_agent")
    assert history()[0].keys() >= {"math/reward/judge", "puzzles/reward/agent"}
    assert history(name="eval")[0].keys() >= {"aime/pass@32", "puzzles/reward/agent"}


def test_the_walk_throughs_export_opens_in_a_pipeline(follow):
    follow("gsm8k.md")
    (line,) = [line for page, line in commands() if page == "gsm8k.md"]
    command.main([*shlex.split(line)[1:], *shortened("grpo", []), "n=2", "device=cpu"])
    chat = pipeline("text-generation", "outputs/gsm8k/policy")
    (reply,) = chat([{"role": "user", "content": "Hi"}], max_new_tokens=2)
    assert reply["generated_text"][-1]["role"] == "assistant"

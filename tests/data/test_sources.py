"""A run trains on the rows that it was given, as they were typed, or says why it cannot."""

import json
from pathlib import Path

import pytest
from PIL import Image

from tests import tiny
from tests.recipes import toy
from tests.runs import history, rewards

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def write_rows(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def trained_on(column="prompts"):
    return [x for call in toy.SEEN for x in call[column][::2]]


@pytest.fixture
def read(train):
    """One step on the first rows of a source, in their order."""

    def read(source, count, *keys):
        sizes = f"batch_size={count}", "shuffle=false", "max_steps=1"
        train("grpo", f"dataset.source={source}", rewards("spy"), *sizes, *keys)

    return read


def test_a_folder_gives_what_its_files_give(read):
    Path("rows").mkdir()
    Path("rows/train.csv").write_text("prompt,answer\n007,007\n1.10,1.10\nNA,NA\n")
    Path("rows/test.csv").write_text("prompt,answer\nother,1\n")
    read("rows", 3)
    assert trained_on() == trained_on("answer") == ["007", "1.10", "NA"]


def test_a_folder_that_says_how_to_read_it_is_read_so(fit):
    Path("set").mkdir()
    Path("set/train.txt").write_text("a\nb\n\nc\nd")
    card = "configs:\n- {config_name: default, data_files: train.txt, sample_by: paragraph}"
    Path("set/README.md").write_text(f"---\n{card}\n---\n")
    fit(dataset={"source": "set", "column": "text"}, batch_size=2, max_steps=1)
    assert {row["prompt"] for row in history("fitted", "samples")} == {"a\nb", "c\nd"}


def test_a_list_of_files_gives_the_rows_of_all(read, fit):
    write_rows("a.jsonl", "one")
    Path("b.csv").write_text("prompt\ntwo\n")
    read("[a.jsonl, b.csv]", 2)
    assert trained_on() == ["one", "two"]
    for name, dataset in {
        "a": {"source": ["a.jsonl", Path("b.csv")]},
        "b": ["a.jsonl", "b.csv"],
    }.items():
        toy.SEEN.clear()
        fit(dataset=dataset, rewards=[toy.spy], batch_size=2, max_steps=1, output_dir=name)
        assert sorted(trained_on()) == ["one", "two"]
    with pytest.raises(ValueError, match=r"there is no file .*c\.jsonl"):
        fit(dataset={"source": ["a.jsonl", "c.jsonl"]})


@pytest.mark.parametrize("text", [json.dumps(CHAT), repr(CHAT)])
def test_a_chat_that_is_stored_as_text_is_a_chat(read, text):
    write_rows("chats.jsonl", {"prompt": text})
    read("chats.jsonl", 1)
    assert trained_on() == [CHAT]


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.jsonl", '"a"', ["dataset.split=test"], "dataset.split is test, and a.jsonl has no"),
        ("a.jsonl", '"a"', ["dataset.name=main"], "dataset.name is main"),
        ("a.jsonl", '"a"\n{"prompt": "b", "image": "b.png"}', [], "line 2: the prompt cannot be"),
        ("a.jsonl", '{"prompt": "b", "Images": ["b.png"]}', [], "needs the model's processor"),
        ("a.jsonl", '{"prompt": "b", "Videos": ["b.mp4"]}', [], "the column 'Videos'"),
        (
            "a.jsonl",
            '"a"\n"b \\ud83d"',
            [],
            "line 2: the prompt cannot be encoded: it holds '\\ud83d', which is half",
        ),
        ("a.jsonl", json.dumps(json.dumps(CHAT)[:-5]), [], "line 1: the 'prompt' cell starts as"),
        ("a.csv", "Here it is:\n```csv\nprompt\na\n```\n", [], "line 2 is a Markdown code fence"),
        ("a.txt", "```\na\n```\n", [], "line 1 is a Markdown code fence"),
        ("a.jsonl", '```json\n"a"\n```\n', [], "line 1 is a Markdown code fence"),
        ("a.jsonl", '{"prompt": "a", "tools": [{"name": "f"}]}', [], "needs prompts that are mess"),
        (
            "a.jsonl",
            json.dumps({"prompt": CHAT}),
            ["chat_template=last.jinja"],
            "line 1: the prompt would lose message 0, as the chat template leaves out the role",
        ),
    ],
)
def test_data_that_would_be_changed_or_dropped_is_refused(train, name, content, keys, message):
    Path(name).write_text(content)
    Path("last.jinja").write_text("{{ messages[-1].content }}")
    Image.new("RGB", (8, 8)).save("b.png")
    assert message in train.fails("grpo", f"dataset.source={name}", *keys)


def test_held_out_prompts_are_left_out_of_training(train, capsys):
    write_rows("a.jsonl", *({"prompt": x, "id": i} for i, x in enumerate("abcb")))
    write_rows("b.jsonl", {"prompt": "c", "id": 9})

    def prompts(*keys):
        sizes = "batch_size=8", "max_steps=1", f"output_dir=out{len(list(Path().glob('out*')))}"
        train("grpo", "dataset.source=a.jsonl", rewards("spy"), *sizes, *keys)
        return set(toy.SEEN[1]["prompts"])

    assert prompts("eval.holdout=1") == {"a", "c"}
    assert prompts("eval.source=b.jsonl") == {"a", "b"}
    assert capsys.readouterr().out.count("Left 1 prompts out of training") == 2
    assert prompts("eval.source=a.jsonl", "eval.on_training_prompts=true") == {"a", "b", "c"}
    refusal = train.fails("grpo", "dataset.source=a.jsonl", "eval.source=a.jsonl")
    assert "eval.on_training_prompts=true" in refusal


class Game:
    def reset(self, level):
        toy.SEEN.append(level)


def test_rows_whose_environments_differ_are_not_the_same(fit):
    toy.SEEN.clear()
    rows = [{"prompt": "Play", "level": level, "id": i} for i, level in enumerate([1, 2, 3, 2])]
    fit(dataset=rows, environment_factory=Game, eval={"holdout": 1}, max_steps=1, batch_size=2)
    assert sorted(toy.SEEN[1:-1]) == [1, 1, 3, 3]


@pytest.mark.parametrize("role", ["value_model", "reward", "built reward"])
def test_a_model_that_reads_ids_needs_the_policys_tokenizer(fit, role):
    from transformers import AutoModelForSequenceClassification

    import rollout

    tiny.scalar("sequence", vocab=tiny.BYTE_VOCAB).save_pretrained("other")
    tiny.byte_tokenizer().save_pretrained("other")
    saved = json.loads(Path("other/tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    Path("other/tokenizer.json").write_text(json.dumps(saved))
    node = {"_component_": "rollout.hub.value_model", "name": "other"}
    loaded = AutoModelForSequenceClassification.from_pretrained("other")
    keys = {
        "value_model": {"value_model": node},
        "reward": {"rewards": [{"_component_": "rollout.rewards.reward_model", "model": node}]},
        "built reward": {"rewards": [rollout.rewards.reward_model(loaded)]},
    }
    with pytest.raises(ValueError, match="has another tokenizer than the policy: id 64 is 'b'"):
        fit("ppo", **keys[role])

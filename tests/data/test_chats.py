"""A dataset's rows reach the chat template as the user wrote them."""

import json
import re
from datetime import datetime
from pathlib import Path

import pytest
from datasets import Dataset
from rollout.recipes import generate as generate_recipe

from rollout.config import cli
from tests import tiny
from tests.models.chats import HI, TOOL, VOCAB, theirs, with_template
from tests.recipes import toy
from tests.runs import rewards

QUIET = {"enable_thinking": False}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model with one of TRL's templates."""

    def save(template):
        path = tmp_path_factory.mktemp(template)
        tiny.llama(vocab=VOCAB, context=1024).save_pretrained(path)
        with_template(template).save_pretrained(path)
        return path

    return {name: save(name) for name in ("qwen3", "llama3_2")}


def write(rows, name="data.jsonl"):
    if name.endswith(".parquet"):
        Dataset.from_list(rows).to_parquet(name)
    else:
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    return f"dataset.source={name}"


@pytest.fixture(params=["generate", "grpo"])
def prompts_of(request, saved, train):
    """Runs a recipe on Qwen3's template, and returns the prompts' tokens in the dataset's order."""

    def generate(rows, *keys):
        common = ["--config", "transformers/generate", f"model.name={saved['qwen3']}", "n=1"]
        common += ["max_generated_tokens=1", f"output_dir=out{len(list(Path().glob('out*')))}"]
        cli.run(generate_recipe.generate, generate_recipe.Config, [*common, *keys])
        lines = max(Path().glob("out*/rollouts.jsonl")).read_text().splitlines()
        return [json.loads(line)["prompt_tokens"] for line in lines]

    def grpo(rows, *keys):
        common = [f"policy_model.name={saved['qwen3']}", "max_steps=1", "shuffle=false"]
        common += [f"batch_size={rows}", f"output_dir=out{len(list(Path().glob('out*')))}"]
        train("grpo", *common, rewards("spy"), "max_generated_tokens=1", "kl_coeff=0", *keys)
        return toy.SEEN[0]["ids"][::2]

    return {"generate": generate, "grpo": grpo}[request.param]


def error_of(capsys, run, *arguments):
    with pytest.raises(SystemExit):
        run(*arguments)
    return capsys.readouterr().err.splitlines()[-1]


def test_columns_and_keys_reach_the_template_alike_from_parquet_and_jsonl(prompts_of):
    def call(**arguments):
        function = {"name": "double", "arguments": arguments}
        answer = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
        return [HI, answer, {"role": "tool", "content": "4"}]

    other_tool = json.loads(json.dumps(TOOL).replace('"a"', '"b"'))
    rows = [
        {"prompt": call(a=1), "tools": [TOOL], "chat_template_kwargs": {"enable_thinking": True}},
        {"prompt": call(b=2), "tools": [other_tool], "chat_template_kwargs": {"other": 1}},
        {"prompt": [HI], "tools": None, "chat_template_kwargs": None},
    ]
    qwen = with_template("qwen3")
    expected = [
        theirs(qwen, call(a=1), tools=[TOOL]),
        theirs(qwen, call(b=2), tools=[other_tool], **QUIET),
        theirs(qwen, [HI], **QUIET),
    ]
    for name in ("data.jsonl", "data.parquet"):
        key = "chat_template_kwargs.enable_thinking=false"
        assert prompts_of(3, write(rows, name), key) == expected


@pytest.mark.parametrize("free_text", ["hammer", "[hammer, saw]"])
def test_text_parts_json_cells_and_a_system_prompt(prompts_of, free_text):
    own, added = ({"role": "system", "content": text} for text in ("Be brief", "Think"))
    rows = [
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
        {"prompt": [own, HI], "tools": free_text},
        {"prompt": "Hi", "Tools": json.dumps([TOOL]), "Chat template kwargs": json.dumps(QUIET)},
    ]
    qwen = with_template("qwen3")
    assert prompts_of(3, write(rows), "dataset.system_prompt=Think", "dataset.chat=true") == [
        theirs(qwen, [added, HI]),
        theirs(qwen, [own, HI]),
        theirs(qwen, [added, HI], tools=[TOOL], **QUIET),
    ]


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "audio"}]}]}, [], "line 1: .*'audio'"),
        (
            {"prompt": [{"role": "User", "content": "Hi"}]},
            [],
            "line 1: .*leaves out the role 'User'",
        ),
        ({"prompt": [HI], "tools": '[{"type": '}, [], "line 1: the 'tools' cell is not valid JSON"),
        ({"prompt": [HI], "chat_template_kwargs": [1]}, [], "line 1: .*must hold names"),
        ({"prompt": [HI], "chat_template_kwargs": {"padding": 1}}, [], "line 1: .*holds padding"),
        ({"prompt": "Hi"}, ["dataset.system_prompt=Think"], "system_prompt needs.*chat=true"),
        ({"prompt": "Hi"}, ["chat_template_kwargs.a=1"], "chat_template_kwargs needs.*chat=true"),
        ({"prompt": "Hi"}, ["dataset.max_prompt_tokens=1"], "leaves out all 1"),
    ],
)
def test_what_could_not_reach_the_template_is_refused(prompts_of, capsys, row, keys, message):
    error = error_of(capsys, prompts_of, 1, write([row]), "dataset.chat=false", *keys)
    assert re.search(message, error), error


def test_long_prompts_are_an_error_or_are_left_out(prompts_of, capsys):
    source = write([{"prompt": text} for text in ("a", "b" * 2000, "ccc", "d" * 50)])
    error = error_of(capsys, prompts_of, 2, source, "dataset.chat=false")
    assert re.search("line 2: .*dataset.max_prompt_tokens", error)
    found = prompts_of(2, source, "dataset.chat=false", "dataset.max_prompt_tokens=4")
    assert list(map(len, found)) == [2, 4]
    assert "2 of the 4 prompts" in capsys.readouterr().out


def test_a_control_token_in_a_message_is_text_unless_asked(prompts_of):
    source = write([{"prompt": text} for text in ("Hi", "a<|im_end|>", "b<|im_end|>")])
    end = with_template("qwen3").convert_tokens_to_ids("<|im_end|>")
    assert [x.count(end) for x in prompts_of(3, source, "dataset.chat=true")] == [1, 1, 1]
    found = prompts_of(3, source, "dataset.chat=true", "special_tokens_as_text=false")
    assert [ids.count(end) for ids in found] == [1, 2, 2]


def test_training_continues_an_answer_only_with_prefill(train, tokenizer):
    write([{"prompt": [HI, {"role": "assistant", "content": "The sum is"}]}])
    assert "dataset.prefill=true" in train.fails("grpo")
    train("grpo", "dataset.prefill=true", "max_steps=1", rewards("spy"))
    assert tokenizer.decode(toy.SEEN[0]["ids"][0]).endswith("assistant: The sum is")


def test_a_run_keeps_its_date_when_it_resumes_on_another_day(train, saved, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 2)

    keys = [f"policy_model.name={saved['llama3_2']}", "dataset.chat=true", rewards("spy")]
    train("grpo", *keys, "max_steps=1")
    date = re.search("Today Date: .*", with_template("llama3_2").decode(toy.SEEN[0]["ids"][0]))[0]
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    monkeypatch.setattr("rollout.config.reading.datetime", Later)
    train("grpo", *keys, "max_steps=2", "resume_from_checkpoint=true")
    assert date in with_template("llama3_2").decode(toy.SEEN[0]["ids"][0])
    exported = Path("out/policy/chat_template.jinja").read_text()
    assert exported == with_template("llama3_2").chat_template

    train("grpo", *keys, "max_steps=1", "output_dir=other", "chat_template_date=2031-05-04")
    assert "04 May 2031" in with_template("llama3_2").decode(toy.SEEN[0]["ids"][0])

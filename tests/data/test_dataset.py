import csv
import io
import json

import datasets
import pytest

from rollout.data.dataset import DatasetOptions, read_examples

TEXTS = [
    "007",
    "NA",
    "2024-01-05",
    "${x}",
    "a, b; c\td",
    'say "hi"',
    "café 終\u2028x",
    "null",
    "1e3",
]
LINES = ["two\nlines", *TEXTS]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "007"}]


def prompts_in(**keys):
    return [example.prompt for example in read_examples(DatasetOptions(**keys))]


def read(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return prompts_in(source=str(tmp_path / name), **settings)


def table(header, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def clean(suffix):
    records = [{"id": i, "prompt": text} for i, text in enumerate(LINES)]
    return {
        "csv": (table(["id", "prompt"], enumerate(LINES)), LINES),
        "jsonl": ("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), LINES),
        "json": (json.dumps(records, indent=1), LINES),
        "txt": ("\n".join(TEXTS) + "\n", TEXTS),
    }[suffix]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "txt"])
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text, id="clean"),
        pytest.param(lambda text: "\ufeff" + text, id="bom"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: "\n\n" + text + "\n  \n\n", id="blank-lines"),
        pytest.param(lambda text: text.rstrip("\n"), id="no-last-newline"),
        pytest.param(lambda text: text.replace("prompt", "Prompt"), id="header-case"),
    ],
)
def test_a_file_as_people_save_it_gives_the_typed_text(tmp_path, suffix, save):
    content, expected = clean(suffix)
    if suffix == "csv" and "\r\n" in save("\n"):  # that also changes the text inside a quoted cell
        expected = list(map(save, expected))
    assert read(tmp_path, f"my prompts [v2].{suffix.upper()}", save(content)) == expected


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("title", ["", "My prompts, draft; 2\n\n", "Prompt{0}\n{0}\n"])
@pytest.mark.parametrize("header", [["prompt"], ["id", " PROMPT ", "note"], ["prompt", "id"]])
def test_delimiters_and_titles(tmp_path, delimiter, title, header):
    if len(header) == 1 and title.startswith("Prompt"):
        title = "Prompts\n"
    rows = [[text if "prompt" in name.lower() else "1,5" for name in header] for text in LINES]
    content = title.format(delimiter * (len(header) - 1)) + table(header, rows, delimiter)
    assert read(tmp_path, "a.csv", content) == LINES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prompt\nHello, world; ok\nprompt, please\n", ["Hello, world; ok", "prompt, please"]),
        ('id, prompt\n1, "Hello, world"\n2, Bye\n', ["Hello, world", "Bye"]),
        ("id,prompt\n1, indented\n,\nid,prompt\n2,b,\n", [" indented", "b"]),
        ("prompt\n" + "x" * 200_000, ["x" * 200_000]),
    ],
    ids=["one-column", "spaces", "joined-files", "long-cell"],
)
def test_csv_typed_by_hand(tmp_path, content, expected):
    assert read(tmp_path, "a.csv", content) == expected


def test_json_may_hold_lines_strings_or_messages(tmp_path):
    assert read(tmp_path, "a.json", '{"prompt": "a"}\n{"prompt": "b"}\n') == ["a", "b"]
    assert read(tmp_path, "a.json", '["a", "b", "c"]', limit=2) == ["a", "b"]
    assert read(tmp_path, "a.jsonl", json.dumps({"chat": CHAT}), column="chat") == [CHAT]


@pytest.mark.parametrize("cells", [LINES, [CHAT, [CHAT[1] | {"name": "a"}]]], ids=["text", "chat"])
def test_parquet_as_a_file_and_as_a_dataset(tmp_path, cells, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    content = io.BytesIO()
    datasets.Dataset.from_dict({"Prompt": cells}).to_parquet(content)
    assert read(tmp_path, "a[1].PARQUET", content.getvalue()) == cells
    (folder := tmp_path / "set").mkdir()
    (folder / "test.parquet").write_bytes(content.getvalue())
    assert prompts_in(source=str(folder), split="test") == cells
    with pytest.raises(ValueError, match=r"dataset\.source.*train"):
        prompts_in(source=str(folder))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n", "no header with the column 'prompt'.*'id,text'"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n\n2, \n', "line 5: the 'prompt' cell is empty"),
        ("a.csv", "id,prompt\n1\n", "line 2: the 'prompt' cell is empty"),
        ("a.csv", 'prompt\na\n""\n', "line 3: the 'prompt' cell is empty"),
        ("a.csv", "id,prompt\n1,Hello, world\n", "line 2: there are 3 cells"),
        ("a.csv", 'id,prompt\n1,"open\n2,b\n', "line 2: a quote"),
        ("a.csv", 'prompt\n"Hi" she said\n', "line 2: a quote"),
        ("a.csv", "prompt\nPrompt, then answer\nb\n", "lines 1 and 2 could each be the header"),
        ("a.csv", "prompt,prompt\na,b\n", "line 1: two columns"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "hello".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"text": "b"}\n', "line 3: .*column 'prompt'.*'text'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": null}\n', "line 2: the 'prompt' cell is empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b\n', "line 2: .*not valid JSON"),
        ("a.jsonl", '{"prompt": 7}\n', "line 1: .*must hold text"),
        ("a.jsonl", '{"prompt": [{"from": "human"}]}\n', "line 1: .*role"),
        ("a.json", '[{"prompt": "a"}, {"prompt": ""}]', "item 2: the 'prompt' cell is empty"),
        ("a.parquet", "text", "not a valid Parquet file"),
        ("a.xlsx", "text", r"not one of \.csv"),
    ],
)
def test_a_bad_file_is_named_with_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_missing_file_is_not_looked_for_on_the_hub(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", None)
    with pytest.raises(ValueError, match=r"there is no file .*data/gone\.CSV"):
        prompts_in(source="data/gone.CSV")


def test_a_folder_from_save_to_disk_is_read_with_its_splits(tmp_path):
    train, test = (datasets.Dataset.from_dict({"prompt": x}) for x in (TEXTS, ["Held out"]))
    train.save_to_disk(one := str(tmp_path / "one"))
    datasets.DatasetDict(train=train, test=test).save_to_disk(both := str(tmp_path / "both"))
    assert prompts_in(source=one) == prompts_in(source=both) == TEXTS
    assert prompts_in(source=both, split="test") == ["Held out"]
    with pytest.raises(ValueError, match="has the splits train, test, and not dev"):
        prompts_in(source=both, split="dev")
    with pytest.raises(ValueError, match="has no splits, and so not test"):
        prompts_in(source=one, split="test")

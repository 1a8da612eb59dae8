"""TRL's and verl's datasets of images, as they are stored."""

import gc
import io
import json
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from PIL import Image, ImageFile

from rollout.data.dataset import DatasetOptions, Rows, read_examples
from rollout.errors import InputError
from rollout.models.image_files import mapped
from tests.tiny_vision import picture, user

A, B = picture(0), picture(1)
EMPTY = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("data/pictures").mkdir(parents=True)
    A.save("data/pictures/a.png")
    B.save("data/pictures/b.png")


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shown(source):
    examples = read_examples(DatasetOptions(source=source))
    return [mapped(x.input, lambda file: file.open().copy()) for x in examples]


def jsonl(*rows):
    Path("data/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "data/rows.jsonl"


def said(text, role="user"):
    return {"role": role, "content": text}


def test_a_column_fills_empty_parts_or_marks_and_else_goes_before_the_first_users_text():
    a, b, system = "pictures/a.png", "pictures/b.png", said("Be brief", "system")
    source = jsonl(
        {"prompt": [system, EMPTY], "image": a},
        {"prompt": [said("<image>\nOr <image>")], "images": [b, {"image": a}]},
        {
            "prompt": [system, said("Which?"), said("A", "assistant"), said("Sure?")],
            "images": [a, b],
        },
        {"prompt": "Which?", "Image": b},
        {"prompt": [{"role": "user", "content": [{"type": "image", "path": a}]}]},
        {"prompt": [said("What is <image>?")], "images": []},
        {"prompt": "Which?", "image": None},
    )
    assert shown(source) == [
        [system, user(A, "Which?")],
        [user(B, "\nOr ", A)],
        [system, user(A, B, "Which?"), said("A", "assistant"), said("Sure?")],
        [user(B, "Which?")],
        [user(A)],
        [said("What is <image>?")],
        "Which?",
    ]


def test_a_csv_file_holds_a_path_or_a_list_of_them():
    both = '"[""pictures/a.png"", ""pictures/b.png""]"'
    more = "3,['pictures/b.png']\n4,pictures\\a.png"  # as pandas and Windows write them
    Path("data/rows.csv").write_text(
        f"prompt,images\nOne, pictures/a.png\nTwo,{both}\nNone,\n{more}"
    )
    expected = [[user(A, "One")], [user(A, B, "Two")], "None", [user(B, "3")], [user(A, "4")]]
    assert shown("data/rows.csv") == expected


@pytest.mark.parametrize("form", ["live", "selected", "parquet", "folder", "list"])
def test_trls_form(form):
    rows = [{"prompt": [EMPTY], "images": [x]} for x in (A, B)]
    dataset = datasets.Dataset.from_list(rows).cast_column(
        "images", datasets.List(datasets.Image())
    )
    dataset.to_parquet("hub [1]/train.parquet" if form == "parquet" else "hub/train.parquet")
    live = {"live": dataset, "selected": dataset.select([1, 1, 0]).select([2, 0]), "list": rows}
    stored = {"parquet": "hub [1]/train.parquet", "folder": "hub"}
    source = stored.get(form) or Rows(live[form], "dataset")
    assert shown(source) == [[user(A, "Which?")], [user(B, "Which?")]]
    assert isinstance(dataset[0]["images"][0], Image.Image)  # the user's own still decodes


def test_verls_form():
    rows = [{"prompt": [said("<image>Which?")], "images": [{"bytes": png(x)}]} for x in (A, B)]
    pandas.DataFrame(rows).to_parquet("rows.parquet")
    assert shown("rows.parquet") == [[user(A, "Which?")], [user(B, "Which?")]]


def test_reading_a_dataset_decodes_no_image_and_holds_none(monkeypatch):
    random = np.random.default_rng(0)
    files = [
        png(Image.fromarray(random.integers(256, size=(200, 200), dtype=np.uint8)))
        for _ in range(200)
    ]
    pandas.DataFrame({"prompt": "Which?", "image": files}).to_parquet("rows.parquet")
    read_examples(DatasetOptions(source="rows.parquet", limit=1))  # which imports what it needs
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    examples = read_examples(DatasetOptions(source="rows.parquet"))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0] + pyarrow.total_allocated_bytes() - before
    tracemalloc.stop()
    assert held < sum(map(len, files)) / 5
    assert examples[7].columns["image"].data() == files[7]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"image": "pictures/c.png"}, r"the image .*data/pictures/c.png cannot be read: No such"),
        ({"image": "rows.jsonl"}, "cannot be read: it is none of JPEG"),
        ({"image": 3}, "an image must be a PIL image, bytes or a path, and one is a int"),
        ({"image": "https://127.0.0.1/a.png"}, "is a URL"),
        ({"prompt": [EMPTY]}, "has 1 empty image parts, and its column image or images holds 0"),
        ({"prompt": "<image><image>", "image": "pictures/a.png"}, "has 2 <image> marks"),
        ({"image": "pictures/a.png", "images": ["pictures/b.png"]}, "both hold images"),
        ({"video": "a.mp4"}, "only text and images are supported"),
    ],
)
def test_a_bad_row_is_named(row, problem):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{problem}"):
        shown(jsonl({"prompt": "Fine"}, {"prompt": "Which?"} | row))

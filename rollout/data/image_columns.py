"""A row's images, as TRL's and verl's datasets hold them, put into its prompt."""

import ast
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollout.data.examples import Example, Prompt
from rollout.data.tables import IMAGE_COLUMNS, same_name
from rollout.errors import InputError
from rollout.models.chat import (
    as_messages,
    as_plain_text,
    has_image,
    image_part,
    is_image_part,
    text_part,
)
from rollout.models.image_files import ImageFile, files_in, is_image

_MARK = "<image>"
_SUFFIXES = (".jpeg", ".jpg", ".png", ".webp")


def read_image_columns(columns: dict[str, Any], folder: Path, where: str) -> list[ImageFile]:
    """The row's images. They also take the place of what its ``columns`` say of them."""
    names = [x for x in columns if any(same_name(x, known) for known in IMAGE_COLUMNS)]
    for name in names:
        cell = _unless_empty(columns[name])
        if isinstance(cell, str) and cell.lstrip().startswith("["):  # as a CSV file holds a list
            try:
                cell = ast.literal_eval(cell.strip()) if "['" in cell else json.loads(cell)
            except (ValueError, SyntaxError) as error:
                raise InputError(f"the {name!r} cell cannot be read as a list: {error}") from error
        if isinstance(cell, list | tuple):
            columns[name] = [ImageFile.of(x, folder, where) for x in cell]
        elif cell is not None:
            columns[name] = ImageFile.of(cell, folder, where)
    found = [files for name in names if (files := list(files_in(columns[name])))]
    if len(found) > 1 and found[0] != found[1]:
        raise InputError(f"{' and '.join(map(repr, names))} both hold images. Rename one.")
    return found[0] if found else []


def with_parts_read(prompt: Prompt, files: list[ImageFile], folder: Path, where: str) -> Prompt:
    """A chat whose image parts all hold a file. The empty ones get ``files``, in order."""
    if isinstance(prompt, str):
        return prompt
    empty = [part for part in _image_parts(prompt) if _is_empty(part)]
    if empty:
        _require_one_each(len(empty), "empty image parts", files)
    rest = iter(files)

    def read(part: Any) -> Any:
        if not is_image_part(part):
            return part
        return image_part(next(rest) if _is_empty(part) else ImageFile.of(part, folder, where))

    return [x | {"content": list(map(read, x["content"]))} if has_image(x) else x for x in prompt]


def showing(prompt: Prompt, files: list[ImageFile]) -> Prompt:
    """A plain prompt with ``files`` at its marks, or else before the first user's text."""
    if all(file in list(files_in(prompt)) for file in files):  # its parts have them
        return prompt
    chat = [dict(message) for message in as_messages(prompt, "user")]
    asking = [x for x in chat if x["role"] != "assistant" and isinstance(x.get("content"), str)]
    if marks := sum(message["content"].count(_MARK) for message in asking):
        _require_one_each(marks, f"{_MARK} marks", files)
        rest = iter(files)
        for message in (x for x in asking if _MARK in x["content"]):
            first, *others = message["content"].split(_MARK)
            parts = [x for text in others for x in (image_part(next(rest)), text_part(text))]
            message["content"] = [x for x in (text_part(first), *parts) if x.get("text") != ""]
        return chat
    if (user := next((message for message in chat if message["role"] == "user"), None)) is None:
        raise InputError("the prompt has no message of a user, which its images could go into")
    own = [text_part(user["content"])] if isinstance(user["content"], str) else user["content"]
    user["content"] = [*map(image_part, files), *(x for x in own if x.get("text") != "")]
    return chat


def require_none_forgotten(examples: Sequence[Example]) -> None:
    """For a policy that sees: refuse rows that look as if they were meant to show it an image."""
    blind = [row for row in examples if not any(files_in(row.input))]
    for row in blind:
        if (row.is_chat or isinstance(row.input, str)) and _MARK in as_plain_text(row.input):
            problem = f"the prompt has an {_MARK} mark, and no column image or images fills it"
            raise InputError(f"{row.where}: {problem}")
    for row in blind if len(blind) == len(examples) else ():
        if names := [name for name, cell in row.columns.items() if _looks_like_an_image(cell)]:
            raise InputError(
                f"{row.where}: the policy would see no image, as {names[0]!r} is not the column "
                "image or images. Rename it. For text alone, give tokenizer a plain tokenizer."
            )


def _looks_like_an_image(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_looks_like_an_image, cell))
    if isinstance(cell, dict):
        return _looks_like_an_image(cell.get("bytes"))
    return is_image(cell) or (isinstance(cell, str) and cell.lower().endswith(_SUFFIXES))


def _image_parts(chat: list[dict[str, Any]]) -> Iterator[Any]:
    return (part for x in filter(has_image, chat) for part in x["content"] if is_image_part(part))


def _is_empty(part: dict[str, Any]) -> bool:
    """Arrow gives each part the keys of all the others. Some datasets number their images."""
    return all(_unless_empty(x) is None for key, x in part.items() if key not in ("type", "index"))


def _unless_empty(cell: Any) -> Any:
    return None if isinstance(cell, str) and not cell.strip() else cell


def _require_one_each(places: int, kind: str, files: list[ImageFile]) -> None:
    if places != len(files):
        raise InputError(
            f"the prompt has {places} {kind}, and its column image or images holds {len(files)}"
        )

"""A transformers processor: the ids of a chat with images, and each image's tensors.

Preparing an image takes long, and the text that stands for it depends only on its size. So a chat's
ids come from those texts, and its images are prepared when a forward needs them.
"""

import copy
import hashlib
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from threading import RLock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from cachetools import LRUCache
from PIL import Image as pil
from torch import Tensor

from rollout.errors import InputError
from rollout.internals.transformers import outside_marked_text
from rollout.models.image_files import ImageFile
from rollout.models.images import Image, Inputs, Sample, processors, with_images

_KEPT_BYTES = 2**29  # of the tensors of the latest images
_KEPT_SIZES = 2**14
_PROBE_SIZES = (256, 192), (168, 224)

_wrapped: WeakKeyDictionary[Any, "Processor"] = WeakKeyDictionary()  # by the user's processor


class _Expansion(NamedTuple):
    """What the processor makes of the template's mark for an image of one size."""

    tokens: int  # placeholders
    text: str


def is_processor(value: Any) -> bool:
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


def text_tokenizer(value: Any) -> Any:
    """A processor's tokenizer, with the processor's chat template. Others stay as they are."""
    if not is_processor(value):
        return value
    if value.chat_template in (None, value.tokenizer.chat_template):
        return value.tokenizer
    tokenizer = copy.copy(value.tokenizer)
    tokenizer.chat_template = value.chat_template
    return tokenizer


def wrap_processor(processor: Any) -> "Processor":
    """The same object for as long as the user's processor keeps its settings."""
    own = {k: x for k, x in vars(processor).items() if isinstance(x, str | int | float)}
    described = repr((own, processor.image_processor.to_dict(), len(processor.tokenizer)))
    settings = hashlib.sha256(described.encode()).hexdigest()[:16]
    if processor not in _wrapped or _wrapped[processor].settings != settings:
        _wrapped[processor] = Processor(processor, settings)
    return _wrapped[processor]


class Processor:
    """It has a private copy of the user's, and any thread may use it."""

    def __init__(self, processor: Any, settings: str) -> None:
        self._inner, self.settings, self._lock = copy.deepcopy(processor), settings, RLock()
        self._inner.chat_template = text_tokenizer(processor).chat_template
        self._mark_text = str(getattr(processor, "image_token", "<image>"))
        self._mark = outside_marked_text(self._mark_text)
        self._inputs: LRUCache[ImageFile, Inputs] = LRUCache(_KEPT_BYTES, _bytes_of)
        self._expansions: LRUCache[tuple[int, int], _Expansion] = LRUCache(_KEPT_SIZES)
        processors.add(self)

    def encode(self, text: str, files: Sequence[ImageFile], is_marked: bool) -> list[int]:
        """The tokens of a rendered chat. ``is_marked`` says that its users' text is sanitised."""
        with self._lock:
            if files and (marks := len(self._mark.findall(text))) != len(files):
                raise InputError(
                    f"it has {len(files)} images, and the chat template marks {marks}. Does the "
                    "template show images in messages of every role that has one?"
                )
            images = list(map(self._image, files))
            if files and not self._can_expand:
                ids = self._run(text, files, is_marked)["input_ids"][0].tolist()
            else:
                ids = self._expanded(text, files, is_marked)
        try:
            return with_images(ids, images)
        except InputError as error:
            name = type(self._inner).__name__
            raise InputError(
                f"{name} treats an image otherwise beside others: it {error}"
            ) from None

    def process(self, file: ImageFile) -> Inputs:
        with self._lock:
            if (inputs := self._inputs.get(file)) is None:
                inputs = self._prepare(file)
            return inputs

    def probe(self) -> Sample:
        """A chat with two made-up images, for checks against the model's own forward."""
        with self._lock:
            inputs = self._run(self._short_chat(2), _probe_files())
            ids, images = inputs["input_ids"][0].tolist(), list(map(self._image, _probe_files()))
        if ids.count(self._token_id) != sum(image.tokens for image in images):
            return images[0].sample()  # ``encode`` will refuse a chat with several
        return Sample(with_images(ids, images), inputs)

    def _image(self, file: ImageFile) -> Image:
        return Image(
            file, self.settings, self._token_id, self._expansion(file).tokens, self.process
        )

    def _expansion(self, file: ImageFile) -> _Expansion:
        if file.size not in self._expansions:
            self._prepare(file)
        return self._expansions[file.size]

    def _prepare(self, file: ImageFile) -> Inputs:
        inputs = self._run(chat := self._short_chat(1), [file])
        ids, (before, _, after) = inputs["input_ids"][0].tolist(), chat.partition(self._mark_text)
        whole = self._inner.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        text = whole[whole.find(before) + len(before) :].removesuffix(after)
        expansion = _Expansion(ids.count(self._token_id), sys.intern(text))
        if self._expansions.setdefault(file.size, expansion) != expansion:
            raise InputError(f"{type(self._inner).__name__} gives images of one size other ids")
        if _bytes_of(inputs) < _KEPT_BYTES:
            self._inputs[file] = inputs
        return inputs

    def _expanded(self, text: str, files: Sequence[ImageFile], is_marked: bool) -> list[int]:
        texts = (self._expansion(file).text for file in files)
        text = self._mark.sub(lambda _: next(texts), text) if files else text
        adds_bos = not self._has_bos(text) and self._adds_bos
        options = {"sanitize_control_tokens": is_marked, "add_special_tokens": adds_bos}
        return self._inner.tokenizer(text, verbose=False, **options)["input_ids"]

    @torch.inference_mode(False)  # a later backward pass may need its tensors
    def _run(self, text: str, files: Sequence[ImageFile], is_marked: bool = False) -> Inputs:
        """As the processor's ``apply_chat_template`` calls it."""
        options: dict[str, Any] = {}
        if self._has_bos(text):
            options["add_special_tokens"] = False
        if is_marked:
            options["sanitize_control_tokens"] = True
        images = [[file.open() for file in files]] if files else None
        output = self._inner(text=[text], images=images, return_tensors="pt", **options)
        return {name: x for name, x in output.items() if isinstance(x, Tensor)}

    def _short_chat(self, images: int) -> str:
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": "What is in it?"}]
        chat = [{"role": "user", "content": parts}]
        return self._inner.apply_chat_template(chat, add_generation_prompt=True)

    @cached_property
    def _token_id(self) -> int:
        """The commonest added token. The id that a processor names may be that of its mark."""
        ids = self._run(self._short_chat(1), _probe_files()[:1])["input_ids"][0].tolist()
        counts = Counter(filter(self._inner.tokenizer.added_tokens_decoder.__contains__, ids))
        return max(counts, key=lambda x: (counts[x], x in self._inner.image_token_ids))

    @cached_property
    def _adds_bos(self) -> bool:
        plain = self._inner.tokenizer("a", add_special_tokens=False)["input_ids"]
        return self._run("a", [])["input_ids"][0].tolist() != plain

    def _has_bos(self, text: str) -> bool:
        return bool(bos := self._inner.tokenizer.bos_token) and text.startswith(bos)

    @cached_property
    def _can_expand(self) -> bool:
        """Some processors number a chat's images, and some ids do not survive decoding."""
        expanded = self._expanded(self._short_chat(2), _probe_files(), is_marked=False)
        return expanded == self.probe().inputs["input_ids"][0].tolist()


def _probe_files() -> list[ImageFile]:
    random = np.random.default_rng(0)
    noises = (random.integers(256, size=(6, 8, 3), dtype=np.uint8) for _ in _PROBE_SIZES)
    pairs = zip(noises, _PROBE_SIZES, strict=True)
    return [ImageFile.of(pil.fromarray(noise).resize(size)) for noise, size in pairs]


def _bytes_of(inputs: Inputs) -> int:
    return sum(x.nbytes for x in inputs.values())

"""One interface to transformers' and torchtune's tokenizers."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

from rollout.errors import InputError, OptionName, OptionTypeError
from rollout.internals.transformers import with_marked_text
from rollout.models.chat import DEFAULT_SETTINGS, ChatSettings, ends_in_answer, plain_messages
from rollout.models.chat_template import MessageAdapter, apply_template, one_exchange
from rollout.models.image_files import files_in
from rollout.models.processing import Processor, is_processor, text_tokenizer, wrap_processor

_ENDS_OF_CALLS = ("<|eom_id|>", "<|call|>")  # Llama 3's and GPT-OSS's
# By the user's tokenizer, and then by the model's size and its own, which added tokens change.
_undecodable_ids: WeakKeyDictionary[Any, dict[tuple[int, int], list[int]]] = WeakKeyDictionary()


class Tokenizer(ABC):
    inner: Any  # the user's own
    special_ids: dict[str, int]  # by their text, where the tokenizer names them
    mark_ids: dict[str, int]  # those, and other added tokens such as <think>
    ids_without_text: set[int | None]  # those that ``decode`` skips
    end_ids: list[int]
    pad_id: int | None
    bos_id: int | None
    start_ids: list[int]  # what ``encode`` puts before any text
    has_chat_template: bool
    processor: Processor | None = None  # if it takes images

    @abstractmethod
    def decodable_ids(self) -> set[int]:
        """The ids that have a text. A model's vocabulary may be padded beyond them."""

    def undecodable_ids(self, vocab_size: int) -> Sequence[int]:
        """Those of a model's ids that have no text. Listing them is slow, so they are kept."""
        sizes = vocab_size, len(self.inner) if isinstance(self.inner, Sized) else 0
        known = _undecodable_ids.setdefault(self.inner, {})
        if sizes not in known:
            known[sizes] = sorted(set(range(vocab_size)) - self.decodable_ids())
        return known[sizes]

    @abstractmethod
    def encode(self, text: str, settings: ChatSettings = DEFAULT_SETTINGS) -> list[int]:
        """Encode raw text, with the tokenizer's BOS if it uses one, and no EOS."""

    @abstractmethod
    def encode_chat(
        self, messages: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS
    ) -> list[int]:
        """Encode messages in the chat template, up to where the assistant starts writing.

        If the last message is the assistant's, that is at the end of its text.
        """

    @abstractmethod
    def chat_text(self, messages: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS) -> str:
        """Roughly the text that ``encode_chat`` encodes, for judging its length."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of ``ids``, without special tokens."""

    @abstractmethod
    def control_tokens(self) -> list[str]:
        """The texts that, inside a message, would be encoded as tokens of the chat's framing."""

    def try_chat(
        self, chat: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS, *, opens: bool = False
    ) -> str:
        """A stand-in chat's text, or "" if that fails. With ``opens``, an answer is to follow."""
        return ""

    def end_of_turn_ids(self) -> list[int]:
        """The token with which the chat template ends an answer, if ``end_ids`` may lack it."""
        return []

    def decode_with_marks(self, ids: Sequence[int]) -> str:
        """The text of ``ids`` with its special tokens, such as those that mark a chat's turns."""
        marks = {index: text for text, index in self.special_ids.items()}
        runs = groupby(ids, key=lambda index: index in marks)
        return "".join(
            "".join(marks[index] for index in run) if is_mark else self.decode(list(run))
            for is_mark, run in runs
        )

    def control_token_in(self, text: str) -> str | None:
        found = self._control_token_pattern.search(text)
        return found[0] if found else None

    def encode_continuation(
        self, text: str, settings: ChatSettings = DEFAULT_SETTINGS
    ) -> list[int]:
        """Encode text that follows other text, without a BOS or SentencePiece's leading space."""
        newline, ids = self.encode("\n"), self.encode("\n" + text, settings)
        if ids[: len(newline)] == newline:
            return ids[len(newline) :]
        return self.encode(text, settings)[len(self.start_ids) :]

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Decode ids that follow others, and keep SentencePiece's leading space."""
        letter, length = self._a_letter
        return self.decode([letter, *ids])[length:]

    def private_copy(self) -> "Tokenizer":
        """A tokenizer that the user's own threads cannot disturb."""
        return self

    @cached_property
    def mark_names(self) -> dict[int, str]:
        return {index: text for text, index in self.mark_ids.items()}

    @cached_property
    def any_mark(self) -> re.Pattern[str]:
        return any_of(self.mark_ids)

    @cached_property
    def _a_letter(self) -> tuple[int, int]:
        letter = self.encode("a")[-1]
        return letter, len(self.decode([letter]))

    @cached_property
    def ends_of_calls(self) -> frozenset[int]:
        """The tokens that may end a turn which calls a tool."""
        own_ends = [self.special_ids[x] for x in _ENDS_OF_CALLS if x in self.special_ids]
        return frozenset([*self.end_ids, *self.end_of_turn_ids(), *own_ends])

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        return any_of(self.control_tokens())


def wrap_tokenizer(tokenizer: Any) -> Tokenizer:
    """A tokenizer of either library, behind our one interface."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if is_processor(tokenizer):
        return TransformersTokenizer(text_tokenizer(tokenizer), wrap_processor(tokenizer))
    if hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "get_vocab"):
        return TransformersTokenizer(tokenizer)
    if all(hasattr(tokenizer, name) for name in ("encode", "decode", "eos_id")):
        return TorchtuneTokenizer(tokenizer)
    raise OptionTypeError(
        "tokenizer",
        f"must be a transformers or torchtune tokenizer, or a processor, not "
        f"{type(tokenizer).__name__}",
    )


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any, processor: Processor | None = None) -> None:
        self.inner, self.processor = tokenizer, processor
        added = tokenizer.added_tokens_decoder.items()
        self.special_ids = {token.content: index for index, token in added if token.special}
        others = {x.content: index for index, x in added if re.fullmatch(r"[<\[].+", x.content)}
        self.mark_ids = others | self.special_ids
        self.ids_without_text = set(self.special_ids.values())
        self.end_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.pad_id, self.bos_id = tokenizer.pad_token_id, tokenizer.bos_token_id
        self.has_chat_template = bool(tokenizer.chat_template)
        # GPT-2 and SmolLM2 name a BOS, and neither adds it nor was trained with it.
        bos = [tokenizer.bos_token_id]
        adds_bos = tokenizer.encode("a")[:1] == bos and self._encode_plain("a")[:1] != bos
        self.start_ids = bos if adds_bos else []

    def decodable_ids(self) -> set[int]:
        return set(self.inner.get_vocab().values())

    @cached_property
    def as_json(self) -> str:
        return self.inner.backend_tokenizer.to_str()

    def private_copy(self) -> Tokenizer:
        inner = copy.deepcopy(self.inner)  # truncation is shared state
        return TransformersTokenizer(inner, self.processor)

    def encode(self, text: str, settings: ChatSettings = DEFAULT_SETTINGS) -> list[int]:
        as_text = {"split_special_tokens": True} if settings.special_tokens_as_text else {}
        ids = self._encode_plain(text, **as_text)
        has_bos = ids[:1] == self.start_ids  # as a chat that the user has rendered does
        return ids if has_bos else self.start_ids + ids

    def encode_chat(
        self, messages: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS
    ) -> list[int]:
        output: dict[str, Any] = {"return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        chat, kwargs, inner = self._for_template(messages), settings.template_kwargs, self.inner
        if settings.special_tokens_as_text:
            output["sanitize_control_tokens"] = True
        elif settings.special_tokens_as_text is None and self.control_token_in(
            repr([chat, kwargs.get("tools"), kwargs.get("documents")])
        ):
            inner, output["sanitize_control_tokens"] = copy.copy(inner), True
            inner.chat_control_tokens = []  # so only the special ones
        if self.processor is None:
            _require_no_image(chat)
            return apply_template(inner, chat, settings, **output)
        files = list(files_in(chat))
        if is_marked := "sanitize_control_tokens" in output:
            chat, kwargs = with_marked_text(inner, chat, kwargs)
        try:
            text = apply_template(inner, chat, ChatSettings(kwargs), tokenize=False)
        except TypeError as error:
            hint = ". Does the chat template take a message with an image?" if files else ""
            raise InputError(f"{error}{hint}") from error
        return self.processor.encode(text, files, is_marked)

    def chat_text(self, messages: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS) -> str:
        return apply_template(self.inner, self._for_template(messages), settings, tokenize=False)

    def control_tokens(self) -> list[str]:
        template = str(self.inner.chat_template)
        return [
            token.content
            for token in self.inner.added_tokens_decoder.values()
            if token.special or (token.content in template and not token.content.isspace())
        ]

    def try_chat(
        self, chat: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS, *, opens: bool = False
    ) -> str:
        with suppress(Exception):  # it may be missing, and raises whatever its author chose
            return self.chat_text(chat, settings.closing_the_last(opens=opens))
        return ""

    def end_of_turn_ids(self) -> list[int]:
        first, second = (self.try_chat(one_exchange(x)) for x in "AZ")
        question, answer = one_exchange("A7")
        thoughtful = self.try_chat([question, answer | {"reasoning_content": "R7"}])
        closing = common_end(first, second).lstrip()
        after_thinking = thoughtful.partition("R7")[2].partition("A7")[0]
        while token := self._control_token_pattern.match(closing):
            if token[0] not in after_thinking:  # which would stop a row before its answer
                return [self.inner.convert_tokens_to_ids(token[0])]
            closing = closing[token.end() :]
        return []

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _encode_plain(self, text: str, **options: Any) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, verbose=False, **options)

    @cached_property
    def _for_template(self) -> MessageAdapter:
        return MessageAdapter(self.inner, self._control_token_pattern, self.processor is not None)


def _require_no_image(chat: list[dict[str, Any]]) -> None:
    if any(files_in(chat)):
        raise InputError(
            "it has an image, which needs the model's processor as ",
            OptionName("tokenizer"),
            ": AutoProcessor.from_pretrained(...), or in a config rollout.hub.processor",
        )


class TorchtuneTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self.inner = copy.copy(tokenizer)
        self.inner.max_seq_len = None  # it would cut a long prompt silently
        self.mark_ids = self.special_ids = dict(getattr(tokenizer, "special_tokens", {}))
        ends = getattr(tokenizer, "stop_tokens", None) or [tokenizer.eos_id]
        self.end_ids = [index for index in ends if _is_id(index)]
        pad_id = getattr(tokenizer, "pad_id", None)
        self.pad_id = pad_id if _is_id(pad_id) else None
        self.bos_id = tokenizer.bos_id if _is_id(tokenizer.bos_id) else None
        self.start_ids = [] if self.bos_id is None else [self.bos_id]
        self.has_chat_template = hasattr(tokenizer, "tokenize_messages")
        self.ids_without_text = {*self.special_ids.values(), tokenizer.bos_id, tokenizer.eos_id}

    def decodable_ids(self) -> set[int]:
        if hasattr(self.inner, "encoder"):  # Qwen
            plain = self.inner.encoder.values()
        elif hasattr(self.inner, "vocab_size"):
            plain = range(self.inner.vocab_size)
        else:  # HuggingFaceBaseTokenizer
            plain = self.inner.tokenizer.get_vocab().values()
        return {*plain, *self.special_ids.values()}

    def encode(self, text: str, settings: ChatSettings = DEFAULT_SETTINGS) -> list[int]:
        if settings.special_tokens_as_text:
            self._require_no_control_token(text)
        return self.inner.encode(text, add_bos=bool(self.start_ids), add_eos=False)

    def encode_chat(
        self, messages: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS
    ) -> list[int]:
        from rollout.models.torchtune import Message

        _require_no_image(plain := plain_messages(messages))
        if settings.template_kwargs or any(message.get("tool_calls") for message in plain):
            raise InputError(
                "a torchtune tokenizer takes no tools, tool calls or chat_template_kwargs. Use the "
                "model's transformers tokenizer."
            )
        if settings.special_tokens_as_text is not False:
            self._require_no_control_token(self.chat_text(plain))
        chat = [
            Message.from_dict(as_dict) if isinstance(original, Mapping) else original
            for original, as_dict in zip(messages, plain, strict=True)
        ]
        answer = chat.pop().text_content if ends_in_answer(plain) else ""

        def with_answer(text: str) -> list[int]:
            return self.inner.tokenize_messages([*chat, Message("assistant", text)])[0]

        # Each tokenizer frames an answer in its own way. Two answers differ only inside the frame.
        first, second = with_answer("A"), with_answer("Z")
        if not answer.strip():
            return first[: common_prefix_length(first, second)]
        closed = with_answer(answer)
        return closed[: len(closed) - len(common_end(first, second))]

    def chat_text(self, messages: Sequence[Any], settings: ChatSettings = DEFAULT_SETTINGS) -> str:
        return "\n".join(str(message.get("content", "")) for message in plain_messages(messages))

    def control_tokens(self) -> list[str]:
        """Found by trying each: Llama 3's tokenizer reads them all as text, and Qwen's none."""
        return [text for text, index in self.special_ids.items() if index in self.encode(text)[-1:]]

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode([index for index in ids if index not in self.ids_without_text])

    def _require_no_control_token(self, text: str) -> None:
        if token := self.control_token_in(text):
            raise InputError(
                f"this torchtune tokenizer cannot encode {token} as text. Use the model's "
                "transformers tokenizer. If you mean that token, set ",
                OptionName("special_tokens_as_text"),
                " to false.",
            )


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    matches_nothing, longest_first = "(?!)", sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or matches_nothing)


def common_end(a: Any, b: Any) -> Any:
    return a[len(a) - common_prefix_length(a[::-1], b[::-1]) :]


def _is_id(value: int | None) -> bool:
    return value is not None and value >= 0


def common_prefix_length(a: Sequence[object], b: Sequence[object]) -> int:
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))

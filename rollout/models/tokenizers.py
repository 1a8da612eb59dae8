"""One interface to transformers' and torchtune's tokenizers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.errors import InputError, OptionTypeError
from rollout.token_lists import common_prefix_length


class Tokenizer(ABC):
    special_ids: dict[str, int]  # by their text, where the tokenizer names them
    end_ids: list[int]
    pad_id: int | None
    bos_id: int | None
    start_ids: list[int]  # what ``encode`` puts before any text
    has_chat_template: bool

    @abstractmethod
    def decodable_ids(self) -> set[int]:
        """The ids that have a text. A model's vocabulary may be padded beyond them."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Encode raw text, with the tokenizer's BOS if it uses one, and no EOS."""

    @abstractmethod
    def encode_chat(self, messages: Sequence[Any]) -> list[int]:
        """Encode messages in the chat template, up to where the assistant starts writing."""

    @abstractmethod
    def chat_text(self, messages: Sequence[Any]) -> str:
        """Roughly the text that ``encode_chat`` encodes, for judging its length."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of ``ids``, without special tokens."""

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows other text, without a BOS or SentencePiece's leading space."""
        newline, ids = self.encode("\n"), self.encode("\n" + text)
        if ids[: len(newline)] == newline:
            return ids[len(newline) :]
        return self.encode(text)[len(self.start_ids) :]

    def encode_chat_reply(self, messages: Sequence[Any], turn: list[int]) -> list[int]:
        """Encode all that the template puts between two turns of the assistant, with ``messages``.

        That starts by closing the first turn, as far as its tokens ``turn`` have not done so.
        """

        def after(answer: str, replies: Sequence[Any]) -> list[int]:
            start = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
            return self.encode_chat([*start, *replies])

        whole = after("A", messages)
        for index, message in enumerate(messages):
            if isinstance(message, Mapping) and isinstance(message.get("content"), str):
                changed = {**message, "content": message["content"] + "Z"}
                if after("A", [*messages[:index], changed, *messages[index + 1 :]]) == whole:
                    raise InputError(f"the chat template leaves out the role {message['role']!r}")
        # Two chats that differ only in the answer end alike from just after that answer.
        ids = _common_end(whole, after("Z", messages))
        return ids[self._already_written(ids, turn) :]

    def private_copy(self) -> "Tokenizer":
        """A tokenizer that the user's own threads cannot disturb."""
        return self

    def _already_written(self, framing: list[int], turn: list[int]) -> int:
        """How many of the first tokens of ``framing`` the policy wrote at the end of ``turn``."""
        for count in range(min(len(framing), len(turn)), 0, -1):
            if framing[:count] == turn[-count:]:
                return count
        # Llama 3 ends a tool call with a token of its own.
        ends = {*self.end_ids, self.special_ids.get("<|eom_id|>")}
        for index, token in enumerate(framing):  # some templates have a space before their end
            if token == turn[-1] or {token, turn[-1]} <= ends:
                return index + 1
            if not self.decode([token]).isspace():
                break
        return 0


def wrap_tokenizer(tokenizer: Any) -> Tokenizer:
    """A tokenizer of either library, behind our one interface."""
    if hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "get_vocab"):
        return TransformersTokenizer(tokenizer)
    if all(hasattr(tokenizer, name) for name in ("encode", "decode", "eos_id")):
        return TorchtuneTokenizer(tokenizer)
    raise OptionTypeError(
        "tokenizer",
        f"must be a transformers or torchtune tokenizer, not {type(tokenizer).__name__}",
    )


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self.inner = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.special_ids = {token.content: index for index, token in added if token.special}
        self.end_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.pad_id, self.bos_id = tokenizer.pad_token_id, tokenizer.bos_token_id
        self.has_chat_template = bool(tokenizer.chat_template)
        # GPT-2 and SmolLM2 name a BOS, and neither adds it nor was trained with it.
        bos = [tokenizer.bos_token_id]
        adds_bos = tokenizer.encode("a")[:1] == bos and self._encode_plain("a")[:1] != bos
        self.start_ids = bos if adds_bos else []

    def decodable_ids(self) -> set[int]:
        return set(self.inner.get_vocab().values())

    def private_copy(self) -> Tokenizer:
        return TransformersTokenizer(copy.deepcopy(self.inner))  # truncation is shared state

    def encode(self, text: str) -> list[int]:
        ids = self._encode_plain(text)
        has_bos = ids[:1] == self.start_ids  # as a chat that the user has rendered does
        return ids if has_bos else self.start_ids + ids

    def encode_chat(self, messages: Sequence[Any]) -> list[int]:
        return self._encode_plain(self.chat_text(messages))

    def chat_text(self, messages: Sequence[Any]) -> str:
        chat = [
            m if isinstance(m, Mapping) else {"role": m.role, "content": m.text_content}
            for m in messages
        ]
        return self.inner.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _encode_plain(self, text: str) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, verbose=False)


class TorchtuneTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self.inner = copy.copy(tokenizer)
        self.inner.max_seq_len = None  # it would cut a long prompt silently
        self.special_ids = dict(getattr(tokenizer, "special_tokens", {}))
        ends = getattr(tokenizer, "stop_tokens", None) or [tokenizer.eos_id]
        self.end_ids = [index for index in ends if _is_id(index)]
        pad_id = getattr(tokenizer, "pad_id", None)
        self.pad_id = pad_id if _is_id(pad_id) else None
        self.bos_id = tokenizer.bos_id if _is_id(tokenizer.bos_id) else None
        self.start_ids = [] if self.bos_id is None else [self.bos_id]
        self.has_chat_template = hasattr(tokenizer, "tokenize_messages")
        self._ids_without_text = {*self.special_ids.values(), tokenizer.bos_id, tokenizer.eos_id}

    def decodable_ids(self) -> set[int]:
        if hasattr(self.inner, "encoder"):  # Qwen
            plain = self.inner.encoder.values()
        elif hasattr(self.inner, "vocab_size"):
            plain = range(self.inner.vocab_size)
        else:  # HuggingFaceBaseTokenizer
            plain = self.inner.tokenizer.get_vocab().values()
        return {*plain, *self.special_ids.values()}

    def encode(self, text: str) -> list[int]:
        return self.inner.encode(text, add_bos=bool(self.start_ids), add_eos=False)

    def encode_chat(self, messages: Sequence[Any]) -> list[int]:
        from torchtune.data import Message

        chat = [Message.from_dict(dict(m)) if isinstance(m, Mapping) else m for m in messages]
        if chat[-1].role == "assistant" and not chat[-1].text_content:  # torchtune's own idiom
            chat.pop()
        # Each tokenizer closes an empty turn in its own way. What two answers share is the prompt.
        first, _ = self.inner.tokenize_messages([*chat, Message("assistant", "A")])
        second, _ = self.inner.tokenize_messages([*chat, Message("assistant", "Z")])
        return _common_start(first, second)

    def chat_text(self, messages: Sequence[Any]) -> str:
        texts = (m["content"] if isinstance(m, Mapping) else m.text_content for m in messages)
        return "".join(map(str, texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode([index for index in ids if index not in self._ids_without_text])


def _common_start(a: list[int], b: list[int]) -> list[int]:
    return a[: common_prefix_length(a, b)]


def _common_end(a: list[int], b: list[int]) -> list[int]:
    return _common_start(a[::-1], b[::-1])[::-1]


def _is_id(value: int | None) -> bool:
    return value is not None and value >= 0

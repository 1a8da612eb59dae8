"""One interface to transformers' and torchtune's tokenizers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any


class Tokenizer(ABC):
    special: dict[str, int]  # by their text, where the tokenizer names them
    end_ids: list[int]
    pad_id: int | None
    bos_id: int | None
    start: list[int]  # what ``encode`` puts before any text
    has_chat_template: bool

    @abstractmethod
    def ids(self) -> set[int]:
        """Those that it can decode."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Raw text, with the tokenizer's BOS if it uses one, and no EOS."""

    @abstractmethod
    def encode_chat(self, messages: Sequence[Any]) -> list[int]:
        """Messages in the chat template, up to where the assistant starts writing."""

    @abstractmethod
    def chat_text(self, messages: Sequence[Any]) -> str:
        """About what ``encode_chat`` encodes."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Text without special tokens."""

    def encode_more(self, text: str) -> list[int]:
        """Text that follows other text: no BOS, and not the space that SentencePiece puts first."""
        line, ids = self.encode("\n"), self.encode("\n" + text)
        if ids[: len(line)] == line:
            return ids[len(line) :]
        return self.encode(text)[len(self.start) :]

    def encode_more_chat(self, messages: Sequence[Any], turn: list[int]) -> list[int]:
        """All that the template puts between two of the assistant's turns, around ``messages``.

        That starts by closing the first, as far as the policy's ``turn`` has not done so.
        """

        def backwards(answer: str, replies: Sequence[Any]) -> list[int]:
            start = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
            return self.encode_chat([*start, *replies])[::-1]

        whole = backwards("A", messages)
        for index, message in enumerate(messages):
            if isinstance(message, Mapping) and isinstance(message.get("content"), str):
                other = {**message, "content": message["content"] + "Z"}
                if backwards("A", [*messages[:index], other, *messages[index + 1 :]]) == whole:
                    raise ValueError(f"the chat template leaves out the role {message['role']!r}")
        ids = _common_start(whole, backwards("Z", messages))[::-1]
        return ids[self._written(ids, turn) :]

    def private(self) -> "Tokenizer":
        """One that the user's threads cannot disturb."""
        return self

    def _written(self, framing: list[int], turn: list[int]) -> int:
        """How much of ``framing`` stands at the end of ``turn``."""
        for count in range(min(len(framing), len(turn)), 0, -1):
            if framing[:count] == turn[-count:]:
                return count
        ends = {*self.end_ids, self.special.get("<|eom_id|>")}  # Llama 3 ends a tool call with it
        for at, token in enumerate(framing):  # some templates have a space before their end
            if token == turn[-1] or {token, turn[-1]} <= ends:
                return at + 1
            if not self.decode([token]).isspace():
                break
        return 0


def adapt_tokenizer(tokenizer: Any) -> Tokenizer:
    if hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "get_vocab"):
        return TransformersTokenizer(tokenizer)
    if all(hasattr(tokenizer, name) for name in ("encode", "decode", "eos_id")):
        return TorchtuneTokenizer(tokenizer)
    raise TypeError(
        f"tokenizer must be a transformers or torchtune tokenizer, not {type(tokenizer).__name__}"
    )


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self.inner = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token.content: index for index, token in added if token.special}
        self.end_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.pad_id, self.bos_id = tokenizer.pad_token_id, tokenizer.bos_token_id
        self.has_chat_template = bool(tokenizer.chat_template)
        # GPT-2 and SmolLM2 name a BOS, and neither adds it nor was trained with it.
        bos = [tokenizer.bos_token_id]
        self.start = bos if tokenizer.encode("a")[:1] == bos != self._plain("a")[:1] else []

    def ids(self) -> set[int]:
        return set(self.inner.get_vocab().values())

    def private(self) -> Tokenizer:
        return TransformersTokenizer(copy.deepcopy(self.inner))  # truncation is shared state

    def encode(self, text: str) -> list[int]:
        ids = self._plain(text)
        return ids if ids[:1] == self.start else self.start + ids  # a rendered chat has its own

    def encode_chat(self, messages: Sequence[Any]) -> list[int]:
        return self._plain(self.chat_text(messages))

    def chat_text(self, messages: Sequence[Any]) -> str:
        chat = [
            m if isinstance(m, Mapping) else {"role": m.role, "content": m.text_content}
            for m in messages
        ]
        return self.inner.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _plain(self, text: str) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, verbose=False)


class TorchtuneTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self.inner = copy.copy(tokenizer)
        self.inner.max_seq_len = None  # it would cut a long prompt silently
        self.special = dict(getattr(tokenizer, "special_tokens", {}))
        ends = getattr(tokenizer, "stop_tokens", None) or [tokenizer.eos_id]
        self.end_ids = [index for index in ends if _is_id(index)]
        pad_id = getattr(tokenizer, "pad_id", None)
        self.pad_id = pad_id if _is_id(pad_id) else None
        self.bos_id = tokenizer.bos_id if _is_id(tokenizer.bos_id) else None
        self.start = [] if self.bos_id is None else [self.bos_id]
        self.has_chat_template = hasattr(tokenizer, "tokenize_messages")
        self.hidden = {*self.special.values(), tokenizer.bos_id, tokenizer.eos_id}

    def ids(self) -> set[int]:
        if hasattr(self.inner, "encoder"):  # Qwen
            plain = self.inner.encoder.values()
        elif hasattr(self.inner, "vocab_size"):
            plain = range(self.inner.vocab_size)
        else:  # HuggingFaceBaseTokenizer
            plain = self.inner.tokenizer.get_vocab().values()
        return {*plain, *self.special.values()}

    def encode(self, text: str) -> list[int]:
        return self.inner.encode(text, add_bos=bool(self.start), add_eos=False)

    def encode_chat(self, messages: Sequence[Any]) -> list[int]:
        from torchtune.data import Message

        chat = [Message.from_dict(dict(m)) if isinstance(m, Mapping) else m for m in messages]
        if chat[-1].role == "assistant" and not chat[-1].text_content:  # torchtune's own idiom
            chat.pop()
        # Each tokenizer closes an empty turn in its own way. What two answers share is the prompt.
        a, b = (self.inner.tokenize_messages([*chat, Message("assistant", x)])[0] for x in "AZ")
        return _common_start(a, b)

    def chat_text(self, messages: Sequence[Any]) -> str:
        texts = (m["content"] if isinstance(m, Mapping) else m.text_content for m in messages)
        return "".join(map(str, texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode([index for index in ids if index not in self.hidden])


def _common_start(a: list[int], b: list[int]) -> list[int]:
    return [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]


def _is_id(value: int | None) -> bool:
    return value is not None and value >= 0

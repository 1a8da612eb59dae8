"""The text of a row while it grows, and when it is done."""

from collections.abc import Sequence

from rollout.models.tokenizers import Tokenizer

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MAX_CHARACTER_TOKENS = 4  # UTF-8 has at most four bytes per character
_MAX_UNSETTLED_TOKENS = 16


class Detokenizer:
    """The text of a growing list of ids, at a constant cost per token.

    A token's text depends on its neighbours: it may hold part of a character, and may lose its
    leading space when it stands first. So new tokens are decoded together with a few before them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text = ""  # the whole characters so far
        self.partial = ""  # what stands for a last character that is still incomplete
        self._decode, self._ids_without_text = tokenizer.decode, tokenizer.ids_without_text
        self._seen = self._settled_length = 0  # tokens taken in, and characters that are final
        self._context: list[int] = []  # the last tokens whose text is final
        self._unsettled: list[int] = []  # the tokens after those

    @property
    def whole_text(self) -> str:
        return self.text + self.partial

    def update(self, ids: Sequence[int], end: int) -> None:
        """Take in what is new in ``ids[:end]``."""
        for token in ids[self._seen : end]:
            if token not in self._ids_without_text:
                self._add_token(token)
        self._seen = max(self._seen, end)

    def _add_token(self, token: int) -> None:
        self._unsettled.append(token)
        piece = self._text_after_context(self._unsettled)
        whole_length = len(piece.rstrip(_PARTIAL_CHARACTER))
        settled_tokens = settled_length = 0
        if piece and whole_length == len(piece):
            settled_tokens, settled_length = len(self._unsettled), len(piece)
        elif len(self._unsettled) > _MAX_UNSETTLED_TOKENS:
            # A run of broken bytes. No later token can change any but the last few of them.
            settled_tokens = len(self._unsettled) - _MAX_CHARACTER_TOKENS
            settled_length = len(self._text_after_context(self._unsettled[:settled_tokens]))
            settled_length = min(settled_length, len(piece))
        whole_length = max(whole_length, settled_length)
        if whole_length or len(self.text) > self._settled_length:
            self.text = self.text[: self._settled_length] + piece[:whole_length]
        self.partial = piece[whole_length:]
        if settled_tokens:
            self._context = self._unsettled[:settled_tokens]
            self._unsettled = self._unsettled[settled_tokens:]
            self._settled_length += settled_length

    def _text_after_context(self, tokens: list[int]) -> str:
        return self._decode(self._context + tokens)[len(self._decode(self._context)) :]


def decode_whole(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of ``ids``, which starts with all that a ``Detokenizer`` has shown of them."""
    text = tokenizer.decode(ids)
    if _PARTIAL_CHARACTER not in text:
        return text
    # One broken character makes some decoders give up the good ones in the same run of bytes.
    detokenizer = Detokenizer(tokenizer)
    detokenizer.update(ids, len(ids))
    return detokenizer.whole_text

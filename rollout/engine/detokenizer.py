"""The text of a completion, while it grows and when it is done."""

from collections.abc import Sequence

from rollout.models.tokenizers import Tokenizer

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """The text of a growing list of ids, at a constant cost per token.

    A token's text depends on its neighbours: it may hold part of a character, and may lose its
    leading space when it stands first. So new tokens are decoded together with a few before them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text = ""  # the whole characters so far
        self.partial = ""  # what stands for a last character that is still incomplete
        self._decode = tokenizer.decode
        # Tokens before ``_settled`` have their final text, of ``_settled_length`` characters.
        # Those from ``_context`` on are decoded again with each new one.
        self._context = self._settled = self._settled_length = self._end = 0

    def update(self, ids: Sequence[int], end: int) -> None:
        """Take in what is new in ``ids[:end]``."""
        while self._end < end:
            self._end += 1
            self._add_token(ids)

    def _add_token(self, ids: Sequence[int]) -> None:
        known = self._decode(ids[self._context : self._settled])
        piece = self._decode(ids[self._context : self._end])[len(known) :]
        whole = piece.rstrip(_PARTIAL_CHARACTER)
        self.text, self.partial = self.text[: self._settled_length] + whole, piece[len(whole) :]
        if piece and not self.partial:
            self._context, self._settled = self._settled, self._end
            self._settled_length = len(self.text)


def decode_whole(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of ``ids``, which starts with all that a ``Detokenizer`` has shown of them."""
    text = tokenizer.decode(ids)
    if _PARTIAL_CHARACTER not in text:
        return text
    # One broken character makes some decoders give up the good ones in the same run of bytes.
    detokenizer = Detokenizer(tokenizer)
    detokenizer.update(ids, len(ids))
    return detokenizer.text + detokenizer.partial

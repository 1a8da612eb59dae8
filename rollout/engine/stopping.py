"""When a row ends, and with what text."""

from collections.abc import Sequence

from rollout.engine.options import Options
from rollout.engine.row import Row
from rollout.models.tokenizers import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class GrowingText:
    """The text of a growing list of ids, at a constant cost a token.

    A token's text depends on its neighbours: it may hold part of a character, and may lose its
    leading space when it stands first. So new tokens are decoded after the last settled ones.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.text = self.rest = ""  # whole characters, and what stands for a last, partial one
        self._decode = tokenizer.decode
        self._settled_text = self._context = self._settled = self._end = 0

    def update(self, ids: Sequence[int], end: int) -> None:
        """Take in what is new in ``ids[:end]``."""
        while self._end < end:
            self._end += 1
            self._take(ids, self._end)

    def _take(self, ids: Sequence[int], end: int) -> None:
        known = self._decode(ids[self._context : self._settled])
        piece = self._decode(ids[self._context : end])[len(known) :]
        whole = piece.rstrip(_BROKEN)
        self.text, self.rest = self.text[: self._settled_text] + whole, piece[len(whole) :]
        if piece and whole == piece:
            self._context, self._settled = self._settled, end
            self._settled_text = len(self.text)


def whole_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of ``ids``, which starts with all that a ``GrowingText`` has shown of them.

    One broken character makes some decoders give up the good ones in the same run of bytes.
    """
    if _BROKEN not in (text := tokenizer.decode(ids)):
        return text
    growing = GrowingText(tokenizer)
    growing.update(ids, len(ids))
    return growing.text + growing.rest


class Stopper:
    """Sets ``finish_reason`` and ``text`` on the rows that their newest token ends."""

    def __init__(self, options: Options, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self.tokenizer, self.min_new_tokens = tokenizer, options.min_new_tokens
        self.strings = options.stop_strings or ()
        if self.strings and tokenizer is None:
            raise ValueError("stop_strings needs tokenizer=")
        self.tokens = set(options.stop_tokens or ())
        if tokenizer is not None:
            if options.stop_tokens is None:
                self.tokens.update(tokenizer.end_ids)
            # Special tokens have no text, so as a string one would never match.
            self.tokens.update(tokenizer.special[s] for s in self.strings if s in tokenizer.special)
        if self.tokens and max(self.tokens) >= vocab_size:
            raise ValueError(
                f"stop_tokens holds the id {max(self.tokens)}, outside the vocabulary of "
                f"{vocab_size} tokens"
            )
        if options.environment is not None and not (self.tokens or self.strings):
            raise ValueError("environment needs stop_tokens or stop_strings, which end a turn")
        self._texts: dict[Row, tuple[GrowingText, int]] = {}  # with where this turn's starts

    def check(self, row: Row) -> None:
        row.text = self._text_before_stop(row) if self.strings else None
        if row.text is not None or row.completion[-1] in self.tokens:
            row.finish_reason = "stop"
        elif not row.room:
            row.finish_reason = "length"
        else:
            return
        self._texts.pop(row, None)
        if row.text is None and self.tokenizer is not None:
            row.text = whole_text(self.tokenizer, row.completion)

    def _text_before_stop(self, row: Row) -> str | None:
        """The text up to a stop string that the newest token completes, if it completes one."""
        assert self.tokenizer is not None
        if row not in self._texts:
            growing = GrowingText(self.tokenizer)
            growing.update(row.completion, row.turn_start)
            self._texts[row] = growing, len(growing.text)
        growing, first = self._texts[row]
        seen = len(growing.text)
        growing.update(row.completion, len(row.completion))
        if len(row.completion) <= self.min_new_tokens:
            return None
        found = [growing.text.find(stop, max(first, seen - len(stop) + 1)) for stop in self.strings]
        starts = [start for start in found if start >= 0]
        return growing.text[: min(starts)] if starts else None

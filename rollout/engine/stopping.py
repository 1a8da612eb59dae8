"""When a row ends, and its text while it grows and when it is done."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from rollout.engine.options import Options
from rollout.engine.row import Row
from rollout.engine.row_table import RowTable
from rollout.errors import OptionError, OptionName
from rollout.models.tokenizers import Tokenizer

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MAX_CHARACTER_TOKENS = 4  # UTF-8 has at most four bytes per character
_MAX_UNSETTLED_TOKENS = 16


def resolve_stop_tokens(
    options: Options, tokenizer: Tokenizer | None, model_end_ids: list[int], vocab_size: int
) -> frozenset[int]:
    """The ids that end a row, with their defaults. It refuses stops that cannot work."""
    tokens, strings = set(options.stop_tokens or ()), options.stop_strings or ()
    if strings and tokenizer is None:
        raise OptionError("stop_strings", "needs tokenizer=")
    if options.stop_tokens is None:
        tokens.update(index for index in model_end_ids if 0 <= index < vocab_size)
    if tokenizer is not None:
        if options.stop_tokens is None:
            tokens.update(tokenizer.end_ids)
            further_ids = tuple(tokenizer.end_of_turn_ids())
            if options.environment is not None and options.has_tool_schemas:
                further_ids += tuple(tokenizer.ends_of_calls)
            tokens.update(index for index in further_ids if 0 <= index < vocab_size)
        # Special tokens have no text, so as a string one would never match.
        tokens.update(tokenizer.special_ids[x] for x in strings if x in tokenizer.special_ids)
    if tokens and max(tokens) >= vocab_size:
        problem = f"holds the id {max(tokens)}, outside the vocabulary of {vocab_size} tokens"
        raise OptionError("stop_tokens", problem)
    if options.environment is not None and not (tokens or strings):
        needs = OptionName("stop_tokens"), " or stop_strings, which end a turn"
        raise OptionError("environment", "needs ", *needs)
    return frozenset(tokens)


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
    return detokenizer.text + detokenizer.partial


class Stopper:
    """Sets ``finish_reason`` and ``text`` on the rows that their newest token ends."""

    def __init__(self, vocab_size: int) -> None:
        self._is_stop_token = np.zeros(vocab_size, bool)  # of any request
        # For rows with stop strings or turns: the text so far, and the turn that it has reached.
        self._texts: WeakKeyDictionary[Row, tuple[Detokenizer, int]] = WeakKeyDictionary()

    def expect(self, stop_tokens: frozenset[int]) -> None:
        self._is_stop_token[list(stop_tokens)] = True

    def may_stop(self, table: RowTable, tokens: np.ndarray) -> list[int]:
        """The lines of the rows that need a ``check`` once they have gained these tokens."""
        is_watched = table.lengths + 1 >= table.watched_from
        return np.flatnonzero(is_watched | self._is_stop_token[tokens]).tolist()

    def check(self, row: Row) -> None:
        row.text = self._text_to_stop_string(row) if row.settings.options.stop_strings else None
        if row.text is not None or row.completion[-1] in row.settings.sampling.stop_tokens:
            self.finish(row, "stop")
        elif not row.tokens_left:
            self.finish(row, "length")

    def finish(self, row: Row, reason: str) -> None:
        tokenizer, has_turns = row.settings.tokenizer, row.settings.options.environment is not None
        if row.text is None and tokenizer is not None:
            if has_turns:  # decoding all of it at the end of each turn would take quadratic time
                detokenizer = self._detokenizer(row, len(row.completion))
                row.text = detokenizer.text + detokenizer.partial
            else:
                row.text = decode_whole(tokenizer, row.completion)
            if reason == "stop":
                row.text += _special_stop_string(row, tokenizer)
        if not (has_turns and reason == "stop"):
            self._texts.pop(row, None)
        row.finish_reason = reason

    def _detokenizer(self, row: Row, length: int) -> Detokenizer:
        """The row's own, once it has read so many tokens. It notes where the turn's text starts."""
        assert row.settings.tokenizer is not None
        detokenizer, turn = self._texts.get(row) or (Detokenizer(row.settings.tokenizer), -1)
        if turn != len(row.replies):
            detokenizer.update(row.completion, row.turn_start)
            row.turn_text_start = len(detokenizer.text + detokenizer.partial)
            self._texts[row] = detokenizer, len(row.replies)
        detokenizer.update(row.completion, length)
        return detokenizer

    def _text_to_stop_string(self, row: Row) -> str | None:
        """The text up to the first stop string, if the newest token completes one."""
        options, detokenizer = row.settings.options, self._detokenizer(row, len(row.completion) - 1)
        searched = len(detokenizer.text)
        detokenizer.update(row.completion, len(row.completion))
        if len(row.completion) <= options.min_new_tokens:
            return None
        cuts = []
        for stop in options.stop_strings or ():
            start = detokenizer.text.find(stop, max(row.turn_text_start, searched - len(stop) + 1))
            if start >= 0:
                cuts.append(start + len(stop) if options.include_stop_string else start)
        return detokenizer.text[: min(cuts)] if cuts else None


def _special_stop_string(row: Row, tokenizer: Tokenizer) -> str:
    """What ``include_stop_string`` adds if a special token, which has no text, stopped the row."""
    options = row.settings.options
    if not options.include_stop_string:
        return ""
    stops = options.stop_strings or ()
    return next((x for x in stops if tokenizer.special_ids.get(x) == row.completion[-1]), "")

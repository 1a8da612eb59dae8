"""``json_schema`` and ``regex``: llguidance says which tokens may come next in each row."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rollout.errors import OptionError, OptionName
from rollout.models.tokenizers import Tokenizer, TransformersTokenizer, common_prefix_length

# JSON Schema ignores unknown keys, so a dict with none of these would constrain nothing.
_SCHEMA_KEYWORDS = {
    # for any value
    "type", "enum", "const", "$ref", "$dynamicRef", "anyOf", "oneOf", "allOf", "not", "if",
    # for objects
    "properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "required",
    "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas",
    # for arrays
    "items", "prefixItems", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems",
    # for strings
    "pattern", "format", "minLength", "maxLength",
    # for numbers
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
}  # fmt: skip
# The spacing of json.dumps. Given free whitespace, a model may write nothing else.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark(str):
    """A grammar in llguidance's own syntax, as the value of ``regex``. The server writes these.

    If one proves too complex in the midst of a row, that row stops and the others go on.
    """


class _Row(Protocol):
    completion: list[int]

    @property
    def turn_start(self) -> int: ...


def compile_grammar(name: str, value: Any) -> str:
    """The option ``json_schema`` or ``regex`` as llguidance's grammar. It needs no tokenizer."""
    if find_spec("llguidance") is None:
        raise OptionError(name, "needs llguidance: pip install 'rollout[grammar]'")
    from llguidance import LLMatcher

    try:
        if isinstance(value, Lark):
            grammar = LLMatcher.grammar_from_lark(value)
        elif name == "regex":
            grammar = LLMatcher.grammar_from_regex(value)
        else:
            grammar = LLMatcher.grammar_from_json_schema(_as_json(value), defaults=JSON_STYLE)
    except (TypeError, ValueError) as error:
        raise OptionError(name, f"cannot be read: {error}") from error
    if (problem := _problem_with(grammar)) is not None:
        raise OptionError(name, f"cannot be built into a grammar: {problem:.500}")
    return grammar


@lru_cache(maxsize=8)
def _problem_with(grammar: str) -> str | None:
    """Why llguidance refuses it, if it does. Every copy of an ``Options`` asks again."""
    from llguidance import LLMatcher

    has_failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0].strip() if has_failed else None


@dataclass
class _Reading:
    """A matcher that has read the first ``tokens`` of the turn at ``turn_start``."""

    matcher: Any
    turn_start: int
    tokens: list[int] = field(default_factory=list)


class Grammar:
    """A logits processor under which each turn matches a grammar, and can stop only then.

    Its matchers are only a cache: each catches up with its row's tokens, and takes back those of a
    wrong draft.
    """

    def __init__(
        self,
        name: str,
        value: Any,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        stop_tokens: frozenset[int],
    ) -> None:
        if not (isinstance(tokenizer, TransformersTokenizer) and tokenizer.inner.is_fast):
            raise OptionError(name, "needs tokenizer=, and one of transformers' fast tokenizers")
        if not (stop_tokens and tokenizer.end_ids):
            needs = "needs a tokenizer with an end token, and ", OptionName("stop_tokens")
            raise OptionError(name, *needs, " to end a text that is complete")
        from llguidance import LLMatcher

        self._end_id, self._stop_ids = tokenizer.end_ids[0], sorted(stop_tokens)
        size = max(vocab_size, len(tokenizer.inner))
        vocabulary = _vocabulary(tokenizer.as_json, size, self._end_id)
        self._name, self._raises = name, True
        self._fresh_matcher = LLMatcher(vocabulary, compile_grammar(name, value), log_level=0)
        self._bitmask(self._fresh_matcher.deep_copy())  # raises if it cannot be built
        self._raises = not isinstance(value, Lark)
        self._readings: WeakKeyDictionary[Any, _Reading] = WeakKeyDictionary()

    def __call__(self, rows: Sequence[_Row], scores: Tensor) -> Tensor:
        """Rule out the tokens that cannot come next, in ``scores [b, v]`` itself."""
        is_banned = self._bans(list(map(self._matcher_after, rows)), scores.shape[1])
        return scores.masked_fill_(torch.from_numpy(is_banned).to(scores.device), -torch.inf)

    def bans_at(
        self, turn: list[int], places: list[int], v: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each of these places in a turn, with the tokens ``[v]`` that could not stand there."""
        matcher = self._fresh_matcher.deep_copy()
        for read, place in pairwise([0, *places]):
            matcher.consume_tokens(turn[read:place])
            yield place, self._bans([matcher], v)[0]

    def _bans(self, matchers: Sequence[Any], v: int) -> np.ndarray:
        packed = np.frombuffer(b"".join(map(self._bitmask, matchers)), np.uint8)
        bits = ~packed.reshape(len(matchers), -1)
        is_banned = np.unpackbits(bits, axis=1, count=v, bitorder="little").view(bool)
        # llguidance knows one end token. Our stop tokens take its place, once the text is complete.
        is_banned[:, self._end_id] = True
        is_banned[:, self._stop_ids] = [[not (x.is_accepting() or x.is_error())] for x in matchers]
        if not self._raises:
            is_banned[is_banned.all(1), self._stop_ids[0]] = False
        return is_banned

    def _bitmask(self, matcher: Any) -> bytes:
        bitmask = matcher.compute_bitmask()
        if matcher.is_error() and self._raises:
            reason = matcher.get_error().split("<state>")[0].strip()
            raise OptionError(self._name, f"is refused by llguidance: {reason:.500}")
        return bitmask

    def _matcher_after(self, row: _Row) -> Any:
        """The row's matcher, once it has read all of the row's present turn."""
        tokens, reading = row.completion[row.turn_start :], self._readings.get(row)
        if reading is None or reading.turn_start != row.turn_start or reading.matcher.is_error():
            matcher = self._fresh_matcher.deep_copy()
            reading = self._readings[row] = _Reading(matcher, row.turn_start)
        kept = len(reading.tokens)
        if tokens[:kept] != reading.tokens:
            kept = common_prefix_length(tokens, reading.tokens)
            reading.matcher.rollback(len(reading.tokens) - kept)
        reading.matcher.consume_tokens(tokens[kept:])
        reading.tokens = tokens
        return reading.matcher


def _as_json(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):  # a pydantic model
        schema = schema.model_json_schema()
    if isinstance(schema, str) and not schema.lstrip().startswith("{"):
        raise ValueError(f"it must be the schema itself, and not a name such as {schema!r:.80}")
    text = schema if isinstance(schema, str) else json.dumps(schema)
    parsed = json.loads(text)
    if isinstance(parsed, dict) and parsed and not parsed.keys() & _SCHEMA_KEYWORDS:
        raise ValueError(
            f"it has no keyword such as type or properties, only {', '.join(parsed):.80}, so it "
            "would allow any JSON. To allow that, pass {}."
        )
    return text


@lru_cache(maxsize=2)
def _vocabulary(tokenizer_json: str, size: int, end_id: int) -> Any:
    """llguidance's tokenizer. It takes about a second to build, and each request needs it."""
    from llguidance import LLTokenizer, TokenizerWrapper
    from tokenizers import Tokenizer as Backend

    settings = json.loads(tokenizer_json) | {"padding": None, "truncation": None}
    vocabulary = LLTokenizer(json.dumps(settings), n_vocab=size, eos_token=end_id)
    # It takes an added token such as <think> for a special one, which no pattern could match.
    as_text = {x["id"] for x in settings["added_tokens"] if not x["special"]} - {end_id}
    if not any(map(vocabulary.is_special_token, as_text)):
        return vocabulary
    backend = Backend.from_str(json.dumps(settings))
    backend.encode_special_tokens = True  # as text

    class WithAddedTokens:
        eos_token_id, bos_token_id = end_id, None
        tokens = tuple(vocabulary.decode_bytes([index]) for index in range(size))
        special_token_ids = tuple(set(filter(vocabulary.is_special_token, range(size))) - as_text)

        def __call__(self, text: str) -> list[int]:
            ids = backend.encode(text, add_special_tokens=False).ids
            is_exact = b"".join(self.tokens[index] for index in ids) == text.encode()
            return ids if is_exact else vocabulary.greedy_tokenize(text)

    return LLTokenizer(TokenizerWrapper(WithAddedTokens()), n_vocab=size)

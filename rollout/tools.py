"""Ready-made environments, as components for configs."""

import ast
import operator
import re
from fractions import Fraction
from typing import Any

from rollout.environments.pending import Turn

__all__ = ["calculator"]

_CALL = re.compile(r"calc\[([^\[\]]*)\]?\Z")  # include_stop_string keeps the last bracket
_MAX_CHARACTERS = 200  # with no powers allowed, this also bounds the size of the result
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def calculator(turn: Turn) -> str | None:
    """Answers ``calc[12 * (3 + 4)]`` with `` = 84``. It needs the stop string ``]``.

    A turn with no call ends the row. Nothing that the model writes is ever run.
    """
    if not (call := _CALL.search(turn.text or "")):
        return None
    try:
        if not re.fullmatch(rf"[0-9+\-*/(). ]{{1,{_MAX_CHARACTERS}}}", call[1]):
            raise SyntaxError
        value = _value(ast.parse(call[1].strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return " = error"
    whole, millionths = divmod(round(abs(value) * 10**6), 10**6)
    sign = "-" if value < 0 else ""
    decimals = f".{millionths:06}".rstrip("0").rstrip(".")
    return f" = {sign}{whole}{decimals}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left), _value(right))
    raise SyntaxError

"""The checks of built-in rewards that a model's text can make endless.

They are sent by value to a worker process. This file imports nothing of ours, since that would import torch there.
"""

import io
import json
import logging
import re
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from decimal import Decimal
from typing import Any


def _decimal_places(parsed: object) -> int:
    """The decimal places that it takes to tell the numbers in a sympy expression from their neighbours."""
    import sympy

    if isinstance(parsed, sympy.MatrixBase):
        return max(map(_decimal_places, parsed), default=0)
    if not isinstance(parsed, sympy.Basic):
        return 0
    places = 0
    for node in sympy.preorder_traversal(parsed):
        if not (isinstance(node, sympy.Expr) and node.is_number):
            continue
        value = node.evalf()
        if not isinstance(value, sympy.Float) or not value:
            continue
        magnitude = Decimal(str(value)).adjusted()
        places = max(places, 4 - magnitude)  # five significant digits
        if node.is_Float:
            exponent = Decimal(str(node)).normalize().as_tuple().exponent
            places = max(places, -int(exponent))  # every digit that was written
    return places


def _parse(readings: list[str]) -> list[object]:
    from math_verify import parse

    return [parsed for text in readings for parsed in parse(text, parsing_timeout=None)]


def equivalent(golds: list[str], guesses: list[str]) -> bool:
    """Whether any reading of the guess equals any reading of the right answer."""
    from math_verify import verify

    gold = _parse(golds)
    guess = _parse(guesses)
    # Math-verify's tolerances are absolute, so they are scaled to the numbers.
    places = max([6, *map(_decimal_places, gold + guess)])
    return verify(gold, guess, float_rounding=places, numeric_precision=places + 9, timeout_seconds=None)


def matches(pattern: re.Pattern[str], text: str, full: bool) -> bool:
    return bool(pattern.fullmatch(text) if full else pattern.search(text))


def fits_schema(schema: dict[str, Any] | bool, text: str) -> bool | ValueError:
    """Whether the text is JSON that fits the schema. A fault in the schema is returned, for the parent to raise."""
    from jsonschema import validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN, as JSON does
        # An empty registry: a `$ref` to a URL is never fetched.
        return validators.validator_for(schema)(schema, registry=Registry()).is_valid(value)
    except (ValueError, RecursionError, ArithmeticError):
        return False
    except Unresolvable as error:
        return ValueError(f"the schema's $ref {error.ref} leads nowhere. Put what it names into the schema.")


def quietly(check: Callable[..., bool | ValueError], arguments: tuple[object, ...]) -> bool | ValueError:
    """Runs a check without its output: math-verify reports each text that it cannot read."""
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return check(*arguments)
    finally:
        logging.disable(logging.NOTSET)

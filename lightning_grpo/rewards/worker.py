"""Work that a model's text can make endless. `bounded.py` runs this file as a script, so it imports nothing of ours."""

import faulthandler
import importlib
import json
import logging
import os
import pickle
import re
import signal
import sys
from decimal import Decimal
from typing import Any

MAX_BYTES = 2 << 30


def _decimal_places(parsed: Any) -> int:
    """How many it takes to tell this expression's numbers from their neighbours."""
    import sympy

    places = 0
    for part in parsed if isinstance(parsed, sympy.MatrixBase) else [parsed]:
        if isinstance(part, sympy.Basic):
            for node in sympy.preorder_traversal(part):
                value = node.evalf() if isinstance(node, sympy.Expr) and node.is_number else None
                if isinstance(value, sympy.Float) and value:
                    written = Decimal(str(node)).normalize().as_tuple().exponent if node.is_Float else 0
                    places = max(places, -int(written), 4 - Decimal(str(value)).adjusted())
    return places


def equivalent(golds: list[str], guesses: list[str]) -> bool:
    """Each side is a list of readings. Math-verify's tolerances are absolute, so they are scaled to the numbers."""
    from math_verify import parse, verify

    gold, guess = ([one for text in side for one in parse(text, parsing_timeout=None)] for side in (golds, guesses))
    places = max([6, *map(_decimal_places, gold + guess)])
    return verify(gold, guess, float_rounding=places, numeric_precision=places + 9, timeout_seconds=None)


def matches(pattern: re.Pattern[str], text: str, full: bool) -> bool:
    return bool(pattern.fullmatch(text) if full else pattern.search(text))


def fits(schema: Any, text: str) -> bool | ValueError:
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


_TASKS: dict[str, tuple[Any, str]] = {
    "equivalent": (equivalent, "math_verify"),
    "matches": (matches, "re"),
    "fits": (fits, "jsonschema"),
}


def serve() -> None:
    """Answers each request twice: once its slow imports are done, and with the result. It ends with its input."""
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb", 0)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):  # sent to a whole job, they must not turn a right answer into a 0
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (soft if 0 <= soft < MAX_BYTES else MAX_BYTES, hard))
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    logging.disable()
    while requests.peek(1):  # type: ignore[union-attr]
        sys.path, seconds, name, arguments = pickle.load(requests)
        task, library = _TASKS[name]
        importlib.import_module(library)
        replies.write(pickle.dumps(None))
        faulthandler.dump_traceback_later(seconds, exit=True)  # unlike an alarm's handler, this needs no interpreter
        result = task(*arguments)
        faulthandler.cancel_dump_traceback_later()
        replies.write(pickle.dumps(result))


if __name__ == "__main__":
    serve()

"""The worker process for checks that a model's text can make endless.

`bounded.py` runs this file as a script. It imports nothing of ours, since that would import torch.
"""

import faulthandler
import importlib
import json
import logging
import os
import pickle
import re
import signal
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any

MAX_BYTES = 2 << 30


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


# Each task with the library that it needs, whose import does not count against the time limit.
_TASKS: dict[str, tuple[Callable[..., bool | ValueError], str]] = {
    "equivalent": (equivalent, "math_verify"),
    "matches": (matches, "re"),
    "fits_schema": (fits_schema, "jsonschema"),
}


def _ignore_job_signals() -> None:
    """Ctrl-C and a scheduler signal every process of a job. That must not turn a right answer into a 0."""
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):  # Windows has no SIGUSR1
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= soft < MAX_BYTES:  # no limit is -1
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, hard))


def _silence_output() -> None:
    devnull = os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, sys.stdout.fileno())
    os.dup2(devnull, sys.stderr.fileno())
    logging.disable()


def serve() -> None:
    """Serves requests until stdin closes. Each gets two replies: None once its imports are done, then its result."""
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    _ignore_job_signals()
    _limit_memory()
    _silence_output()
    while requests.peek(1):  # type: ignore[union-attr]
        parent_path, seconds, name, arguments = pickle.load(requests)
        sys.path = parent_path
        task, library = _TASKS[name]
        importlib.import_module(library)
        replies.write(pickle.dumps(None))
        # Unlike an alarm's handler, this ends the process even while C code holds the interpreter.
        faulthandler.dump_traceback_later(seconds, exit=True)
        result = task(*arguments)
        faulthandler.cancel_dump_traceback_later()
        replies.write(pickle.dumps(result))


if __name__ == "__main__":
    serve()

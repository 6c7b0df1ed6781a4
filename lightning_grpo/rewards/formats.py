"""Rewards for the form of a completion."""

import json
import re
from pathlib import Path
from typing import Any

from lightning_grpo.errors import require
from lightning_grpo.rewards import bounded
from lightning_grpo.rewards.answers import after_reasoning


class RegexMatch:
    """1 if the pattern is found in the completion.

    Args:
        pattern: A regular expression, in which `.` also matches a new line.
        full: The whole completion, without surrounding space, must match.
    """

    def __init__(self, pattern: str, full: bool = False) -> None:
        try:
            self.pattern, self.full = re.compile(pattern, re.DOTALL), full
        except re.error as error:
            raise ValueError(f"pattern={pattern!r} is not a regular expression: {error}.") from error

    def __call__(self, completion: str) -> float:
        return float(bounded.holds("matches", self.pattern, completion.strip() if self.full else completion, self.full))


class ReasoningFormat:
    """1 for one block of reasoning and then an answer. The opening tag may be missing: many templates write it.

    Args:
        opening: Starts the reasoning.
        closing: Ends it.
    """

    def __init__(self, opening: str = "<think>", closing: str = "</think>") -> None:
        self.opening, self.closing = opening, closing

    def __call__(self, completion: str) -> float:
        body = completion.lstrip().removeprefix(self.opening)
        reasoning, _, answer = body.partition(self.closing)
        once = self.opening not in body and self.closing not in answer
        return float(once and bool(reasoning.strip()) and bool(answer.strip()))


class JSONSchema:
    """1 if the completion, after any reasoning and outside a code fence, is JSON that fits the schema.

    Args:
        schema: The schema, or the path of a file with it. Without one, any JSON will do.
    """

    def __init__(self, schema: dict[str, Any] | str | None = None) -> None:
        from jsonschema import SchemaError, validators  # slow to import

        loaded = json.loads(Path(schema).read_bytes()) if isinstance(schema, str) else schema or {}
        try:
            validators.validator_for(loaded).check_schema(loaded)
        except SchemaError as error:
            raise ValueError(f"schema is not a valid JSON Schema: {error.message}") from error
        self.schema = loaded

    def __call__(self, completion: str, prefill: str = "") -> float:
        # A prefill may be the start of the JSON, or words that lead up to it.
        for text in {
            after_reasoning(completion, prefill).strip(),
            after_reasoning(f"{prefill}{completion}", "").strip(),
        }:
            fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.DOTALL | re.IGNORECASE)
            if bounded.holds("fits", self.schema, fenced[1] if fenced else text):
                return 1.0
        return 0.0


class LengthPenalty:
    """0 up to `soft_limit` tokens, falling evenly to -1 at `hard_limit`: DAPO's soft penalty for length.

    Args:
        soft_limit: The longest completion that costs nothing.
        hard_limit: Usually `max_new_tokens`.
    """

    def __init__(self, soft_limit: int, hard_limit: int) -> None:
        require(0 <= soft_limit < hard_limit, f"soft_limit={soft_limit} must lie below hard_limit={hard_limit}.")
        self.soft_limit, self.hard_limit = soft_limit, hard_limit

    def __call__(self, completion: str, completion_ids: list[int]) -> float:
        return max(-1.0, min(0.0, (self.soft_limit - len(completion_ids)) / (self.hard_limit - self.soft_limit)))

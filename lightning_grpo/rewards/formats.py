"""Rewards for the form of a completion."""

import json
import re
from pathlib import Path
from typing import Any

from lightning_grpo.data.messages import after_reasoning, with_think_tags
from lightning_grpo.errors import SettingError, require, require_flag, require_number, require_text
from lightning_grpo.rewards import checks
from lightning_grpo.rewards.pool import run_check


class RegexMatch:
    """1 if the pattern is found in the completion.

    Args:
        pattern: A regular expression, in which `.` also matches a new line.
        full: The whole completion, without surrounding space, must match.
    """

    def __init__(self, pattern: str, full: bool = False) -> None:
        require_text("pattern", pattern)
        require_flag("full", full)
        try:
            self.pattern = re.compile(pattern, re.DOTALL)
        except re.error as error:
            raise SettingError(f"pattern={pattern!r} is not a regular expression: {error}.") from error
        self.full = full

    def __call__(self, completion: str) -> float:
        text = completion.strip() if self.full else completion
        return float(run_check(checks.matches, "re", self.pattern, text, self.full))


class ReasoningFormat:
    """1 for one block of reasoning and then an answer. The opening tag may be missing: many templates write it.

    Args:
        opening: Starts the reasoning. With the default tags, a model's own marks for reasoning count too.
        closing: Ends it.
    """

    def __init__(self, opening: str = "<think>", closing: str = "</think>") -> None:
        require_text("opening", opening)
        require_text("closing", closing)
        require(opening != closing, f"opening and closing are both {opening!r}. Give two different tags.")
        self.opening = opening
        self.closing = closing

    def __call__(self, completion: str) -> float:
        if (self.opening, self.closing) == ("<think>", "</think>"):
            completion = with_think_tags(completion)
        body = completion.lstrip().removeprefix(self.opening)
        reasoning, _, answer = body.partition(self.closing)
        has_one_block = self.opening not in body and self.closing not in answer
        return float(has_one_block and bool(reasoning.strip()) and bool(answer.strip()))


class JSONSchema:
    """1 if the completion, after any reasoning and outside a code fence, is JSON that fits the schema.

    Args:
        schema: The schema, or the path of a file with it. Without one, any JSON will do.
    """

    def __init__(self, schema: dict[str, Any] | str | None = None) -> None:
        from jsonschema import SchemaError, validators  # slow to import

        try:
            loaded = json.loads(Path(schema).read_bytes()) if isinstance(schema, str | Path) else schema or {}
        except (OSError, ValueError) as error:
            raise SettingError(f"schema={schema!r} is not a readable JSON file: {error}") from error
        require(isinstance(loaded, dict | bool), f"schema={schema!r:.80} must be a mapping, or a file with one.")
        try:
            validators.validator_for(loaded).check_schema(loaded)
        except SchemaError as error:
            raise SettingError(f"schema is not a valid JSON Schema: {error.message}") from error
        self.schema = loaded

    def __call__(self, completion: str, prefill: str = "") -> float:
        # A prefill may be the start of the JSON, or words that lead up to it.
        without_prefill = after_reasoning(completion, prefill).strip()
        with_prefill = after_reasoning(f"{prefill}{completion}", "").strip()
        for text in {without_prefill, with_prefill}:
            fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.DOTALL | re.IGNORECASE)
            if run_check(checks.fits_schema, "jsonschema", self.schema, fenced[1] if fenced else text):
                return 1.0
        return 0.0


class LengthPenalty:
    """0 up to `soft_limit` tokens, falling evenly to -1 at `hard_limit`: DAPO's soft penalty for length.

    Args:
        soft_limit: The longest completion that costs nothing.
        hard_limit: Usually `max_new_tokens`.
    """

    def __init__(self, soft_limit: int, hard_limit: int) -> None:
        require_number("soft_limit", soft_limit, at_least=0)
        require_number("hard_limit", hard_limit)
        require(soft_limit < hard_limit, f"soft_limit={soft_limit} must lie below hard_limit={hard_limit}.")
        self.soft_limit = soft_limit
        self.hard_limit = hard_limit

    def __call__(self, completion: str, completion_ids: list[int]) -> float:
        penalty = (self.soft_limit - len(completion_ids)) / (self.hard_limit - self.soft_limit)
        return max(-1.0, min(0.0, penalty))

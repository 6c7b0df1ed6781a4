"""`teacher_hint`: the prompt that a teacher reads, with a row's worked answer added."""

from dataclasses import dataclass, replace

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.rows import fields_of, filled, fold
from lightning_grpo.errors import DataError, warn
from lightning_grpo.records import Prompt, Row


def check_columns(template: str, row: Row) -> None:
    missing = [name for name in fields_of(template) if fold(name) not in row.columns]
    if missing:
        raise DataError(
            f"teacher_hint names the column {missing[0]!r}, which {row.where} lacks "
            f"(it has: {', '.join(row.columns)}). Name one of those."
        )


def hint_for(template: str, row: Row) -> str:
    """Empty for a row that has nothing in the template's columns."""
    cells = {name: row.columns.get(name, row.columns.get(fold(name))) for name in fields_of(template)}
    return filled(template, cells) or ""


def hinted_size(template: str, row: Row) -> int:
    """A rough size, by which to find the longest of the teacher's prompts."""
    return len(str(row.prompt)) + len(hint_for(template, row))


def _with_hint(row: Row, hint: str) -> Row:
    addition = f"\n\n{hint}"
    if isinstance(row.prompt, str):
        return replace(row, prompt=row.prompt + addition)
    places = [index for index, message in enumerate(row.prompt) if message["role"] == "user"]
    if not places:
        raise DataError(f"{row.where} has no user's message to put teacher_hint in. Add one.")
    messages = list(row.prompt)
    last = messages[places[-1]]
    part = addition if isinstance(last["content"], str) else [{"type": "text", "text": addition}]
    messages[places[-1]] = last | {"content": last["content"] + part}
    return replace(row, prompt=messages)


@dataclass(frozen=True)
class Hints:
    """Makes the teacher's prompt from the policy's."""

    template: str
    encoder: PromptEncoder
    has_episodes: bool

    def __call__(self, prompt: Prompt, new_tokens: int) -> Prompt:
        """`new_tokens` must fit the context after it. Only a row that asks to be skipped goes without its hint."""
        row = prompt.row
        if any(fold(name) not in row.columns for name in fields_of(self.template)):
            warn("Some rows lack a column that teacher_hint names, so it is empty for them.")
        hint = hint_for(self.template, row)
        if not hint:
            return prompt
        if self.has_episodes and row.images:
            self._check_is_its_row(prompt)
        # max_prompt_length is a limit for the policy's prompts, which have passed it.
        row = replace(_with_hint(row, hint), format=replace(row.format, max_prompt_length=None))
        try:
            return self.encoder(row, new_tokens) or prompt
        except DataError as error:
            raise DataError(f"With teacher_hint added, {error}") from error

    def _check_is_its_row(self, prompt: Prompt) -> None:
        """After an observation with an image, a prompt also holds turns that its row does not."""
        try:
            again = self.encoder(prompt.row, 1)
        except DataError:  # the row has more images than placeholders
            again = None
        if again is None or again.ids != prompt.ids:
            raise DataError(
                f"On {prompt.row.where} an image came in the middle of an episode, where no hint can be shown. "
                "Unset teacher_hint."
            )

"""Makes a row's token ids, once. The sampler and the trainer both use these."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from lightning_grpo.data.messages import text_of
from lightning_grpo.data.reasoning import opened_reasoning
from lightning_grpo.data.template import ChatTemplate
from lightning_grpo.errors import DataError
from lightning_grpo.log import log
from lightning_grpo.model import anatomy
from lightning_grpo.records import ImageInputs, Prompt, Row

# A tokenizer takes some hundreds of bytes for a character, and aborts the process if it cannot get them.
_PIECE = 100_000
MAX_TOKENS = 2_000_000  # for a model that states no context


def _prefill(row: Row, text: str) -> str:
    if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
        return text_of(row.prompt[-1])
    return opened_reasoning(text)


@contextmanager
def _naming_chat_false() -> Iterator[None]:
    """For a template that applies by default: its errors also say how to turn it off."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{error} To do without the chat template, set chat=False.") from error


class PromptEncoder:
    def __init__(self, processor: Any, model: Any, stop_ids: frozenset[int], tools: Sequence[Any] = ()) -> None:
        self.processor = processor
        self.stop_ids = stop_ids
        config = model.config
        self.tokenizer = anatomy.tokenizer_of(processor)
        self.sees = bool(anatomy.tower_of(model))
        self.context = anatomy.context_length(config)
        self.image_token = str(getattr(processor, "image_token", "")) if processor is not self.tokenizer else ""
        self.template = ChatTemplate(processor, self.image_token, tools)
        frame = [getattr(config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        opening, closing = (self.tokenizer.decode([i]) if i is not None and self.sees else "" for i in frame)
        self.placeholder = opening + self.image_token + closing
        self._embedded = anatomy.vocabulary_of(model)
        self._media = anatomy.media_token_ids(config)
        self._announced = False

    def as_shown(self, row: Row) -> Row:
        """The row as the model sees it: a string that gets the chat template by default is a user's message."""
        if not (isinstance(row.prompt, str) and row.format.template_strings and self.template.owner.chat_template):
            return row
        with _naming_chat_false():
            if self.template.holds_markup(row, row.prompt):
                return row
        return replace(row, prompt=[{"role": "user", "content": row.prompt}])

    @rank_zero_only
    def announce(self, rows: Iterable[Row]) -> None:
        """Says, once, that the chat template applies by default. Some base models have one that they never learnt."""
        if not self._announced and any(self.as_shown(row) is not row for row in rows):
            log.info("GRPO prompts: each string gets the model's chat template. For plain text, set `chat: false`.")
            self._announced = True

    def before_checkpoint(self, row: Row, max_new_tokens: int) -> Prompt | None:
        """Encodes a row while a checkpoint may be yet to load. It refuses only what no checkpoint would allow."""
        try:
            return self(row, max_new_tokens)
        except DataError:
            return self(replace(row, format=replace(row.format, template_strings=False, legacy=True)), max_new_tokens)

    def __call__(self, row: Row, max_new_tokens: int) -> Prompt | None:
        """None for a prompt that is too long and may be skipped."""
        if row.images and not (self.sees and self.image_token):
            way_out = "Pass its processor, not its tokenizer." if self.sees else "Use a vision-language model."
            raise DataError(f"{row.where} has images, but this model takes only text. {way_out} Or drop the column.")
        shown = self.as_shown(row)
        with nullcontext() if shown is row else _naming_chat_false():
            text = self._text(shown)
        found = text.count(self.image_token) if self.image_token else 0
        if found != len(row.images):
            raise DataError(
                f"{row.where} has {len(row.images)} images but {found} image placeholders. Give one for each image, "
                "or none: they are then added."
            )
        # As in transformers: a tokenizer's template writes all special tokens, a processor's may leave BOS to it.
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        special = not has_bos and (isinstance(shown.prompt, str) or self.processor is not self.tokenizer)
        limit, why = self._limit(row, max_new_tokens)
        kept = self._end_past(limit, text, row)
        if not (ids := self.ids_of(kept, row, special)):
            raise DataError(f"{row.where}: the prompt is empty once it is tokenised. Fill or remove that row.")
        prompt = Prompt(row, ids, prefill=_prefill(row, text))
        if row.images and kept is text:
            prompt = self.with_images(prompt, text, special)
        if len(prompt.ids) <= limit:
            return prompt
        if row.format.long_prompts == "skip" and limit > 0:
            warnings.warn(f"Prompts of over {limit} tokens are skipped, as long_prompts asks.", stacklevel=1)
            return None
        if row.format.long_prompts == "truncate" and not row.images and limit > 1:
            start = [self.tokenizer.bos_token_id] if has_bos or ids[0] == self.tokenizer.bos_token_id else []
            return replace(prompt, ids=start + ids[len(start) - limit :])
        choices = '"skip" (images are never cut)' if row.images else '"skip" or "truncate"'
        raise DataError(
            f"{row.where}: the prompt is too long. It has {'' if kept is text else 'over '}{len(prompt.ids)} tokens, "
            f"more than {why}, shorten the prompt, or set long_prompts to {choices}."
        )

    def _limit(self, row: Row, max_new_tokens: int) -> tuple[int, str]:
        limits = [(MAX_TOKENS, f"the {MAX_TOKENS:,} that any prompt may have. Split the row")]
        if (most := row.format.max_prompt_length) is not None:
            limits.append((most, f"max_prompt_length={most}. Raise that"))
        if self.context is not None:
            room = f"the model's context of {self.context} less max_new_tokens={max_new_tokens}. Lower max_new_tokens"
            limits.append((self.context - max_new_tokens, room))
        return min(limits)

    def is_far_past(self, limit: int, text: str, row: Row) -> bool:
        """Whether a long text surely has more tokens than that. It is never tokenised whole."""
        return self._end_past(limit, text, row) is not text

    def _end_past(self, limit: int, text: str, row: Row) -> str:
        """The text, or only as much of a long one's end as is surely past the limit."""
        tokens = 0
        for start in range(len(text) - _PIECE, 0, -_PIECE):
            tokens += len(self.ids_of(text[start : start + _PIECE], row)) - 16  # a cut may add a few
            if tokens > limit:
                return text[start:]
        return text

    def ids_of(self, text: str, row: Row, special: bool = False) -> list[int]:
        try:
            ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        except TypeError as error:
            raise DataError(f"{row.where}: the prompt has broken characters (lone surrogates). Retype it.") from error
        if unknown := [token for token in ids if token >= self._embedded and token not in self._media]:
            raise DataError(
                f"{row.where} has the token {self.tokenizer.decode(unknown[:1])!r}, whose id {unknown[0]} is past the "
                f"model's {self._embedded} embeddings. Call model.resize_token_embeddings(len(tokenizer)), or use the "
                "model's own tokenizer."
            )
        return ids

    def decoder(self, stop_ids: Iterable[int]) -> Callable[[list[int]], str]:
        """For what the model wrote. Of the special tokens only ends and padding go: the others may be its tags."""
        ends = {*self.stop_ids, *stop_ids, self.tokenizer.pad_token_id} - {None}
        dropped = {token for token in ends if not self.tokenizer.decode([token], skip_special_tokens=True)}
        return lambda ids: self.tokenizer.decode([token for token in ids if token not in dropped])

    def _text(self, row: Row) -> str:
        if not isinstance(row.prompt, str):
            self.template.check(row, row.prompt)
            return self.template.render(row, row.prompt)
        if not row.images or self.image_token in row.prompt:
            return row.prompt
        if "<image>" in row.prompt:
            return row.prompt.replace("<image>", self.placeholder)
        bos = self.tokenizer.bos_token if row.prompt.startswith(self.tokenizer.bos_token or "\0") else ""
        return bos + self.placeholder * len(row.images) + row.prompt.removeprefix(bos)

    def _process(self, row: Row, text: str, indices: Sequence[int], special: bool) -> tuple[dict[str, Tensor], ...]:
        """The processor's output for one prompt, as what follows the tokens and what follows the images."""
        images = [row.images[index]() for index in indices]
        try:
            output = self.processor(text=[text], images=[images], add_special_tokens=special, return_tensors="pt")
        except ValueError as error:
            raise DataError(f"{row.where}: the processor refuses its images: {error}") from error
        tensors = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        by_token = {k: v[0] for k, v in tensors.items() if v.shape == output["input_ids"].shape and k.endswith("_ids")}
        return by_token, {k: v for k, v in tensors.items() if k not in by_token and k != "attention_mask"}

    def _pixels(self, row: Row, indices: Sequence[int]) -> dict[str, Tensor]:
        return self._process(row, self.placeholder * len(indices), indices, special=False)[1]

    def with_images(self, plain: Prompt, text: str, special: bool) -> Prompt:
        row = plain.row
        by_token, by_image = self._process(row, text, range(len(row.images)), special)
        ids = by_token.pop("input_ids").tolist()
        geometry = {k: v for k, v in by_image.items() if not k.startswith("pixel") and not torch.is_floating_point(v)}
        return replace(plain, ids=ids, images=ImageInputs(partial(self._pixels, row), by_token, geometry, plain.ids))

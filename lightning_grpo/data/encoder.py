"""Makes a row's token ids, once. The sampler and the trainer both use these."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from transformers import PreTrainedModel

from lightning_grpo.data.messages import Schemas, as_chat, opened_reasoning, text_of
from lightning_grpo.data.template import ChatTemplate, Processor
from lightning_grpo.errors import DataError, warn
from lightning_grpo.log import log
from lightning_grpo.model import anatomy
from lightning_grpo.records import ImageInputs, Prompt, Row

Tensors = dict[str, Tensor]

# A tokenizer takes some hundreds of bytes for a character, and aborts the process if it cannot get them.
_CHUNK_CHARACTERS = 100_000
MAX_TOKENS = 2_000_000  # for a model that states no context
_HELD_PIXEL_BYTES = 1 << 30  # of one batch. Further pictures are prepared again when the tower wants them


def stop_ids_of(model: PreTrainedModel, processor: Processor) -> frozenset[int]:
    """The tokens at which a completion ends."""
    end_ids = [*anatomy.end_ids(model), anatomy.tokenizer_of(processor).eos_token_id]
    return frozenset(token for token in end_ids if token is not None)


@contextmanager
def _suggesting_chat_false() -> Iterator[None]:
    """Adds to the errors of a template that applies by default how to turn it off."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{error} To do without the chat template, set chat=False.") from error


class PromptEncoder:
    """Turns a `Row` into a `Prompt` for one model: its chat template, tokens, images and limit on length."""

    def __init__(
        self, processor: Processor, model: PreTrainedModel, stop_ids: frozenset[int], tools: Schemas = ()
    ) -> None:
        self.processor = processor
        self.stop_ids = stop_ids
        config = model.config
        self.tokenizer = anatomy.tokenizer_of(processor)
        self.sees = bool(anatomy.tower_of(model))  # whether the model takes images
        self.context = anatomy.context_length(config)
        self.image_token = str(getattr(processor, "image_token", "")) if processor is not self.tokenizer else ""
        self.template = ChatTemplate(processor, self.image_token, tools)
        opening = self._vision_marker(getattr(config, "vision_start_token_id", None))
        closing = self._vision_marker(getattr(config, "vision_end_token_id", None))
        self.placeholder = opening + self.image_token + closing
        self._vocab_size = anatomy.vocabulary_of(model)
        self._media_ids = anatomy.media_token_ids(config)
        self.announced = False

    def _vision_marker(self, token_id: int | None) -> str:
        return self.tokenizer.decode([token_id]) if token_id is not None and self.sees else ""

    def as_shown(self, row: Row) -> Row:
        """The row as the model sees it: a string that gets the chat template by default is a user's message."""
        if not (isinstance(row.prompt, str) and row.format.template_strings and self.template.owner.chat_template):
            return row
        with _suggesting_chat_false():
            if self.template.holds_markup(row, row.prompt):
                return row
        return replace(row, prompt=as_chat(row.prompt))

    @rank_zero_only
    def announce(self, rows: Iterable[Row]) -> None:
        """Says, once, that the chat template applies by default. Some base models have one that they never learnt."""
        if not self.announced and any(self.as_shown(row) is not row for row in rows):
            log.info("GRPO prompts: each string gets the model's chat template. For plain text, set `chat: false`.")
            self.announced = True

    def batch(self, rows: list[Row], max_new_tokens: int) -> list[Prompt | None]:
        """Decodes and resizes the rows' pictures on all cores, and holds them for the tower."""
        if not any(row.images for row in rows):
            return [self(row, max_new_tokens) for row in rows]
        encode = partial(self, max_new_tokens=max_new_tokens, held_bytes=_HELD_PIXEL_BYTES // len(rows))
        first = encode(rows[0])  # alone, since a tokenizer changes its settings in its first call
        with ThreadPoolExecutor() as threads:
            return [first, *threads.map(encode, rows[1:])]

    def __call__(self, row: Row, max_new_tokens: int, is_reply: bool = False, held_bytes: int = 0) -> Prompt | None:
        """The row's prompt, or None if it is too long and may be skipped. `is_reply`: the new tokens are given ones."""
        if row.images and not (self.sees and self.image_token):
            way_out = "Pass its processor, not its tokenizer." if self.sees else "Use a vision-language model."
            raise DataError(f"{row.where} has images, but this model takes only text. {way_out} Or drop the column.")
        shown = self.as_shown(row)
        with nullcontext() if shown is row else _suggesting_chat_false():
            text = self.text_of(shown)
        found = text.count(self.image_token) if self.image_token else 0
        if found != len(row.images):
            raise DataError(
                f"{row.where} has {len(row.images)} images but {found} image placeholders. Give one for each image, "
                "or none: they are then added."
            )
        # As in transformers: a tokenizer's template writes all special tokens, a processor's may leave BOS to it.
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        special = not has_bos and (isinstance(shown.prompt, str) or self.processor is not self.tokenizer)
        limit, why = self._limit(row, max_new_tokens, is_reply)
        kept = self._tail_over_limit(limit, text, row)
        is_whole = kept is text
        ids = self.ids_of(kept, row, special)
        if not ids:
            raise DataError(f"{row.where}: the prompt is empty once it is tokenised. Fill or remove that row.")
        prompt = Prompt(row, ids, prefill=self.prefill_of(row, text))
        if row.images and is_whole:
            prompt = self.with_images(prompt, text, special, held_bytes)
        if len(prompt.ids) <= limit:
            return prompt
        if row.format.long_prompts == "skip" and limit > 0:
            warn(f"Prompts of over {limit} tokens are skipped, as long_prompts asks.")
            return None
        if row.format.long_prompts == "truncate" and not row.images and limit > 1:
            start = [self.tokenizer.bos_token_id] if has_bos or ids[0] == self.tokenizer.bos_token_id else []
            return replace(prompt, ids=start + ids[len(start) - limit :])
        choices = '"skip" (images are never cut)' if row.images else '"skip" or "truncate"'
        raise DataError(
            f"{row.where}: the prompt is too long. It has {'' if is_whole else 'over '}{len(prompt.ids)} tokens, "
            f"more than {why}, shorten the prompt, or set long_prompts to {choices}."
        )

    def _limit(self, row: Row, max_new_tokens: int, is_reply: bool) -> tuple[int, str]:
        """The most tokens that a row's prompt may have, and the words for that limit in an error."""
        limits = [(MAX_TOKENS, f"the {MAX_TOKENS:,} that any prompt may have. Split the row")]
        max_length = row.format.max_prompt_length
        if max_length is not None:
            limits.append((max_length, f"max_prompt_length={max_length}. Raise that"))
        if self.context is not None:
            room = f"the model's context of {self.context} less max_new_tokens={max_new_tokens}. Lower max_new_tokens"
            if is_reply:
                room = f"the model's context of {self.context} less the reply's {max_new_tokens}. Shorten the reply"
            limits.append((self.context - max_new_tokens, room))
        return min(limits)

    def is_far_past(self, limit: int, text: str, row: Row) -> bool:
        """Whether a long text surely has more tokens than `limit`. It is never tokenised whole."""
        return self._tail_over_limit(limit, text, row) is not text

    def _tail_over_limit(self, limit: int, text: str, row: Row) -> str:
        """The text, or only as much of a long one's end as is surely past the limit."""
        tokens = 0
        for start in range(len(text) - _CHUNK_CHARACTERS, 0, -_CHUNK_CHARACTERS):
            tokens += len(self.ids_of(text[start : start + _CHUNK_CHARACTERS], row)) - 16  # a cut may add a few
            if tokens > limit:
                return text[start:]
        return text

    def ids_of(self, text: str, row: Row, special: bool = False) -> list[int]:
        try:
            ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        except TypeError as error:
            raise DataError(f"{row.where}: the prompt has broken characters (lone surrogates). Retype it.") from error
        unknown = [token for token in ids if token >= self._vocab_size and token not in self._media_ids]
        if unknown:
            raise DataError(
                f"{row.where} has the token {self.tokenizer.decode(unknown[:1])!r}, whose id {unknown[0]} is past the "
                f"model's {self._vocab_size} embeddings. Call model.resize_token_embeddings(len(tokenizer)), or use "
                "the model's own tokenizer."
            )
        return ids

    def decoder(self, stop_ids: Iterable[int]) -> Callable[[list[int]], str]:
        """A function that decodes completions. It drops ends and padding: other special tokens may be tags."""
        ends = {*self.stop_ids, *stop_ids, self.tokenizer.pad_token_id} - {None}
        dropped = {token for token in ends if not self.tokenizer.decode([token], skip_special_tokens=True)}
        return lambda ids: self.tokenizer.decode([token for token in ids if token not in dropped])

    @staticmethod
    def prefill_of(row: Row, text: str) -> str:
        """The start of the model's message that a prompt already holds. `text` is the rendered prompt."""
        if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
            return text_of(row.prompt[-1])
        return opened_reasoning(text)

    def text_of(self, row: Row) -> str:
        """The text to tokenise: a chat in its template, or a string with a placeholder for each image."""
        if not isinstance(row.prompt, str):
            self.template.check(row, row.prompt)
            return self.template.render(row, row.prompt)
        if not row.images or self.image_token in row.prompt:
            return row.prompt
        if "<image>" in row.prompt:
            return row.prompt.replace("<image>", self.placeholder)
        bos = self.tokenizer.bos_token
        if not bos or not row.prompt.startswith(bos):
            bos = ""
        return bos + self.placeholder * len(row.images) + row.prompt.removeprefix(bos)

    def _process(self, row: Row, text: str, indices: Sequence[int], special: bool) -> tuple[Tensors, Tensors]:
        """The processor's output for one prompt: the tensors with an entry for each token, and those of the images."""
        images = [row.images[index]() for index in indices]
        try:
            output = self.processor(text=[text], images=[images], add_special_tokens=special, return_tensors="pt")
        except ValueError as error:
            raise DataError(f"{row.where}: the processor refuses its images: {error}") from error
        tensors = {name: x for name, x in output.items() if isinstance(x, Tensor) and name != "attention_mask"}
        shape = tensors["input_ids"].shape
        by_token = {name: x[0] for name, x in tensors.items() if name.endswith("_ids") and x.shape == shape}
        return by_token, {name: x for name, x in tensors.items() if name not in by_token}

    def _pixels(self, row: Row, held: list[Tensors], indices: Sequence[int]) -> Tensors:
        """`held` may have those of all the row's images, for the first call."""
        if held and len(indices) == len(row.images):
            return held.pop()
        held.clear()
        return self._process(row, self.placeholder * len(indices), indices, special=False)[1]

    def with_images(self, plain: Prompt, text: str, special: bool, held_bytes: int = 0) -> Prompt:
        """The prompt with each image's placeholder expanded, and with the inputs that the model needs for them."""
        row = plain.row
        by_token, by_image = self._process(row, text, range(len(row.images)), special)
        ids = by_token.pop("input_ids").tolist()
        geometry = {name: x for name, x in by_image.items() if not (name.startswith("pixel") or x.is_floating_point())}
        held = [by_image] if sum(value.nbytes for value in by_image.values()) <= held_bytes else []
        images = ImageInputs(partial(self._pixels, row, held), by_token, geometry, plain.ids)
        return replace(plain, ids=ids, images=images)

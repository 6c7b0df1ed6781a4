"""Makes a row's token ids, once. The sampler and the trainer both use these."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jinja2
import torch
from torch import Tensor

from lightning_grpo.errors import DataError
from lightning_grpo.records import ImageInputs, Messages, Prompt, Row


def _is_image(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url")


class PromptEncoder:
    def __init__(self, processor: Any, config: Any, sees: bool, context: int | None, tools: Sequence[Any] = ()) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.context, self.tools = context, list(tools)
        self.sees = sees
        self.image_token = str(getattr(processor, "image_token", "")) if processor is not self.tokenizer else ""
        frame = [getattr(config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        opening, closing = (self.tokenizer.decode([token]) if token is not None and sees else "" for token in frame)
        self.placeholder = opening + self.image_token + closing

    def __call__(self, row: Row, max_new_tokens: int) -> Prompt | None:
        """None for a prompt that is too long and may be skipped."""
        if row.images and not (self.sees and self.image_token):
            way_out = "Pass its processor, not its tokenizer." if self.sees else "Use a vision-language model."
            raise DataError(f"{row.where} has images, but this model takes only text. {way_out} Or drop the column.")
        text = self.text(row)
        found = text.count(self.image_token) if self.image_token else 0
        if found != len(row.images):
            raise DataError(
                f"{row.where} has {len(row.images)} images but {found} image placeholders. Give one for each image, "
                "or none: they are then added."
            )
        # As in transformers: a tokenizer's template writes all special tokens, a processor's may leave BOS to it.
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        special = not has_bos and (isinstance(row.prompt, str) or self.processor is not self.tokenizer)
        try:
            ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        except TypeError as error:
            raise DataError(f"{row.where}: the prompt has broken characters (lone surrogates). Retype it.") from error
        if not ids:
            raise DataError(f"{row.where}: the prompt is empty once it is tokenised. Fill or remove that row.")
        prompt = self._with_images(row, text, special, ids) if row.images else Prompt(row, ids)
        return self._within_limit(prompt, max_new_tokens)

    def text(self, row: Row) -> str:
        if not isinstance(row.prompt, str):
            return self.render(row, row.prompt)
        if not row.images or self.image_token in row.prompt:
            return row.prompt
        if "<image>" in row.prompt:
            return row.prompt.replace("<image>", self.placeholder)
        bos = self.tokenizer.bos_token if row.prompt.startswith(self.tokenizer.bos_token or "\0") else ""
        return bos + self.placeholder * len(row.images) + row.prompt.removeprefix(bos)

    def render(self, row: Row, messages: Messages, with_tools: bool = True) -> str:
        """The chat template's text for these messages, ready for the model to go on."""
        owner = self.processor if self.processor.chat_template else self.tokenizer
        if not owner.chat_template:
            raise DataError(
                f"{row.where} is a chat, but the tokenizer has no chat template. Use string prompts without "
                "system_prompt or chat, or set the tokenizer's chat_template."
            )
        options = dict(row.format.chat_template_kwargs) | ({"tools": self.tools} if self.tools and with_tools else {})
        begun = messages[-1]["role"] == "assistant"
        if owner is not self.tokenizer or row.images:
            messages = self._in_parts(messages, len(row.images))
        try:
            return owner.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun, **options
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise DataError(f"{row.where}: the model's chat template refuses these messages: {error}") from error

    def defused(self, text: str) -> str:
        """Breaks up special tokens in a tool's output, which could otherwise end a turn or ask for an image."""
        for token in self.tokenizer.added_tokens_decoder.values():
            if token.special:
                text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        return text

    def _in_parts(self, messages: Messages, images: int) -> Messages:
        """Contents as lists of parts, which processors' templates expect, with placeholders where there are none."""

        def parts(content: Any) -> list[dict[str, Any]]:
            if not isinstance(content, str):
                return [{"type": "image"} if _is_image(part) else part for part in content]
            pieces = content.split("<image>") if images else [content]
            both = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})][1:]
            return [part for part in both if part.get("text") != ""] or both

        messages = [message | {"content": parts(message.get("content", ""))} for message in messages]
        every = [part for message in messages for part in message["content"]]
        if images and not any(_is_image(part) or self.image_token in part.get("text", "") for part in every):
            first = next((message for message in messages if message["role"] == "user"), messages[0])
            first["content"] = [*[{"type": "image"}] * images, *first["content"]]
        return messages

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

    def _with_images(self, row: Row, text: str, special: bool, unexpanded: list[int]) -> Prompt:
        by_token, by_image = self._process(row, text, range(len(row.images)), special)
        ids = by_token.pop("input_ids").tolist()
        geometry = {k: v for k, v in by_image.items() if not k.startswith("pixel") and not torch.is_floating_point(v)}
        return Prompt(row, ids, ImageInputs(partial(self._pixels, row), by_token, geometry, unexpanded))

    def _within_limit(self, prompt: Prompt, max_new_tokens: int) -> Prompt | None:
        row, length = prompt.row, len(prompt.ids)
        limits = []
        if (most := row.format.max_prompt_length) is not None:
            limits.append((most, f"max_prompt_length={most}. Raise that"))
        if self.context is not None:
            room = f"the model's context of {self.context} less max_new_tokens={max_new_tokens}. Lower max_new_tokens"
            limits.append((self.context - max_new_tokens, room))
        limit, why = min(limits, default=(length, ""))
        if length <= limit:
            return prompt
        if row.format.long_prompts == "skip" and limit > 0:
            warnings.warn(f"Prompts of over {limit} tokens are skipped, as long_prompts asks.", stacklevel=1)
            return None
        if row.format.long_prompts == "truncate" and prompt.images is None and limit > 1:
            start = prompt.ids[:1] if prompt.ids[0] == self.tokenizer.bos_token_id else []
            return Prompt(row, start + prompt.ids[len(start) - limit :])
        choices = '"skip" (images are never cut)' if prompt.images else '"skip" or "truncate"'
        raise DataError(
            f"{row.where}: the prompt is too long. It has {length} tokens, more than {why}, shorten the prompt, "
            f"or set long_prompts to {choices}."
        )

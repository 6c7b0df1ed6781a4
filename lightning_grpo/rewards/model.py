"""A reward model."""

import math
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_grpo.errors import SettingError, is_out_of_memory, require, require_count
from lightning_grpo.model.loading import hub_options
from lightning_grpo.rewards.loop import current_device


class RewardModel:
    """The score that a sequence classifier gives to the prompt and the completion together.

    Args:
        model: A hub name, a folder or a loaded model.
        tokenizer: By default the model's.
        label: Which output to read, for a model with several.
        batch_size: Texts in one pass. It is halved if memory runs out.
        device: Where it runs; by default on the Trainer's device. A model with a `device_map` stays where it is.
        model_kwargs: For `from_pretrained`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        label: int | None = None,
        batch_size: int = 8,
        device: str | None = None,
        model_kwargs: dict[str, Any] | None = None,
    ) -> None:
        require_count("batch_size", batch_size)
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise SettingError(f"device={device!r} is no device. Write it as cpu, cuda or cuda:1.") from error
        options = model_kwargs or {}
        if isinstance(model, str):
            model = AutoModelForSequenceClassification.from_pretrained(model, **options)
        if tokenizer is None or isinstance(tokenizer, str):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer or model.name_or_path, **hub_options(options))
        outputs = model.config.num_labels
        require(label is not None or outputs == 1, f"The reward model has {outputs} outputs. Choose one with label=...")
        is_output = label is None or (type(label) is int and -outputs <= label < outputs)
        require(is_output, f"label={label!r} must be the number of an output, from 0 to {outputs - 1}.")
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.label = label or 0
        self._has_device_map = "device_map" in options or hasattr(model, "hf_device_map")
        self._is_placed = False
        # A decoder finds each row's last token by its own padding id; if ours is another, rows go one at a time.
        can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
        self.batch_size = batch_size if can_pad else 1

    def place(self, default: torch.device) -> None:
        """Moves the model to its own device, or else to this one."""
        if self.device is not None or not self._has_device_map:
            with torch.inference_mode(False):
                self.model.to(self.device or default)
        self._is_placed = True

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer(prompt + completion)["input_ids"]
        if self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(prompt + completion, return_dict=True)["input_ids"]
        return self.tokenizer("\n".join(str(message["content"]) for message in prompt + completion))["input_ids"]

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        if not self._is_placed:  # it is called by another reward, or outside a run
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            self.place(current_device() or accelerator or torch.device("cpu"))
        rows = [{"input_ids": self._ids(*pair)} for pair in zip(prompts, completions, strict=True)]
        scores: list[float] = []
        while len(scores) < len(rows):
            try:
                scores += self._scores(rows[len(scores) : len(scores) + self.batch_size])
            except RuntimeError as error:
                if self.batch_size == 1 or not is_out_of_memory(error):
                    raise
                self.batch_size //= 2
        # A NaN from an overflow is a failure. As a score, it would mean that this reward does not apply.
        return [-math.inf if math.isnan(score) else score for score in scores]

    @torch.no_grad()
    def _scores(self, rows: list[dict[str, list[int]]]) -> list[float]:
        batch = self.tokenizer.pad(rows, padding=len(rows) > 1, padding_side="right", return_tensors="pt")
        return self.model(**batch.to(self.model.device)).logits[:, self.label].float().tolist()

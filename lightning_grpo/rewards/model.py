"""A reward model."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_grpo.errors import require, require_counts
from lightning_grpo.model.loading import hub_options


class RewardModel:
    """The score that a sequence classifier gives to the prompt and the completion together.

    Args:
        model: A hub name, a folder or a loaded model.
        tokenizer: By default the model's.
        label: Which output to read, for a model with several.
        batch_size: Texts in one pass.
        device: Where it runs; by default this process's accelerator.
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
        require_counts(batch_size=batch_size)
        options = model_kwargs or {}
        if isinstance(model, str):
            model = AutoModelForSequenceClassification.from_pretrained(model, **options)
        if tokenizer is None or isinstance(tokenizer, str):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer or model.name_or_path, **hub_options(options))
        outputs = model.config.num_labels
        require(label is not None or outputs == 1, f"The reward model has {outputs} outputs. Choose one with label=...")
        self.model, self.tokenizer, self.label, self.device = model.eval(), tokenizer, label or 0, device
        # A decoder finds each row's last token by its own padding id; if ours is another, rows go one at a time.
        can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == model.config.pad_token_id
        self.batch_size = batch_size if can_pad else 1

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer(prompt + completion)["input_ids"]
        if self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(prompt + completion, return_dict=True)["input_ids"]
        return self.tokenizer("\n".join(str(message["content"]) for message in prompt + completion))["input_ids"]

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        self.model.to(self.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        rows = [{"input_ids": self._ids(*pair)} for pair in zip(prompts, completions, strict=True)]
        scores = []
        for start in range(0, len(rows), self.batch_size):
            some = rows[start : start + self.batch_size]
            batch = self.tokenizer.pad(some, padding=len(some) > 1, padding_side="right", return_tensors="pt")
            scores.append(self.model(**batch.to(self.model.device)).logits[:, self.label].float())
        return torch.cat(scores).tolist()

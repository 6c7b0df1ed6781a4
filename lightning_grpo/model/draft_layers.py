"""Layers for multi-token prediction (MTP): files hold them for speculative decoding, and training skips them."""

import re
from typing import Any

from torch import Tensor

from lightning_grpo.model import origin, quantisation

_COUNTS = ("mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules", "num_nextn_predict_layers")


def _declared(config: Any) -> list[tuple[Any, str]]:
    """The config objects and fields that count such layers."""
    parts = config, config.get_text_config(decoder=True)
    return [(part, name) for part in parts for name in _COUNTS if vars(part).get(name)]


def _is_draft(name: str, depth: int | None) -> bool:
    """They are named for their purpose, or numbered on from the model's last layer."""
    numbered = re.match(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.", name)
    past_the_last = numbered is not None and depth is not None and int(numbered[1]) >= depth
    return past_the_last or re.search(r"(^|\.)mtp", name) is not None


def carry_over(base: Any, options: dict[str, Any], config: Any) -> dict[str, Tensor]:
    """The draft layers in the files of `base`. If they cannot go into an export, `config` stops declaring them."""
    if any(_is_draft(name, None) for name, _ in base.named_parameters()):
        return {}  # this model has loaded them, and saves them itself
    stored = origin.stored_config(base, options)
    weights = {}
    if stored is not None and not quantisation.settings_in(stored) and not origin.was_resized(base, options):
        texts = [part.get_text_config(decoder=True) for part in (stored, config)]
        depth = max(text.num_hidden_layers for text in texts) if _declared(stored) else None
        files = origin.stored_weights(base, options)
        weights = {name: value for name, value in files.items() if _is_draft(name, depth)}
    if not weights:
        for part, name in _declared(config):
            setattr(part, name, 0)
    return weights

"""All that the package knows of earlier formats. `format.header` upgrades a checkpoint as it is first read.

Format 2 adds rollouts in flight. 3 adds the job, the defaults that it resolved, its held-out rows, paused rows and the
marks in its folders. 4 adds the run's id and its settings.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_grpo import files
from lightning_grpo.checkpoint import folders
from lightning_grpo.checkpoint.values import digest, job_digest
from lightning_grpo.data.held_out import val_count

_ABSENT: dict[str, Any] = {
    **dict.fromkeys(("tokenizer", "schedule", "launch", "validation", "first_validation", "base")),
    **{"changes": {}, "in_flight": {}, "job": {}, "generate": {}, "compiled": [], "weights": {}, "trained": ""},
    **{"stage": "GRPO", "has_first_weights": True, "cispo_cap": "epsilon"},
}
_ABSENT_IN_FLIGHT = {"columns": None, "tools": None, "other_prompts": (), "branches": (), "kept": (), "experts": ()}
_DEFAULTS_BEFORE_3 = {"gradient_clip_val": None, "max_epochs": None, "autotune": False}


def upgrade(checkpoint: dict[str, Any], saved: dict[str, Any]) -> None:
    """Gives the header, `saved`, each entry of today's format. An empty job is taken for any job."""
    for state in checkpoint.values():  # in place, since Lightning hands the data module its state
        if state is saved or (isinstance(state, dict) and "rows_a_step" in state):
            state.update(_data_state(state))
    saved |= _ABSENT | saved
    for entry in filter(None, saved["in_flight"].values()):
        entry |= _ABSENT_IN_FLIGHT | {"failed": {}} | entry
        entry["other_prompts"] = [{"template_kwargs": {}} | other for other in entry["other_prompts"]]
    for validation in filter(None, (saved["validation"], saved["first_validation"])):
        validation["table"] = {}  # its prompts had other keys
    saved["identity"].setdefault("vocabulary", None)
    saved["run"] = job_digest(saved["job"]) if saved["job"] else digest([saved["identity"], saved["seed"]])[:12]
    saved["settings"] = {}  # they may hold keys
    defaults = checkpoint.get("lightning_grpo_command", {}) if saved["job"] else _DEFAULTS_BEFORE_3
    validation_due = checkpoint.get("lightning_grpo_validation_due", False)
    saved["command"] = {"defaults": defaults, "validation_due": validation_due}


def _data_state(state: dict[str, Any]) -> dict[str, Any]:
    """Takes a data module's state, or a header, which records how the prompts of a user's DataLoader are made."""
    # Before format 3, no string got the chat template by default, and a chat could end with the assistant's message.
    state = {"prompts": {"chat": False, "continue_final_message": True}} | state
    if "rows" not in state:
        return state
    state = {"weights": None, "curriculum": {}, "held": []} | state
    if "held_out" in state:
        return state | {"held_out": {name: state["held_out"][name] for name in ("val_size", "whole_rows", "keys")}}
    return state | {"split_rule": partial(_never_trained_on, state["rows"])}


def _never_trained_on(trained_rows: int | None, keys: np.ndarray, val_size: float) -> np.ndarray:
    """Formats 1 and 2 held rows out by their places: a stream's first, and a fixed permutation of a table's.

    They recorded only how many rows trained. If that does not fit the data, no place is known to have been held out.
    """
    count = val_count(val_size, len(keys))
    if trained_rows is not None:
        if trained_rows != len(keys) - count:
            return keys[:0]
        keys = keys[np.random.RandomState(0).permutation(len(keys))]
    return np.setdiff1d(keys[:count], keys[count:])


def job_beside(path: Path, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What is known of the job of a checkpoint that records none, from the config in its run's folder."""
    model = saved["source"]["model"]
    job: dict[str, Any] = {"model": os.path.realpath(model) if os.path.isdir(model) else model}
    config = path.parent.parent / "config.yaml"
    if config.is_file():
        settings = yaml.safe_load(config.read_bytes())
        rewards = settings["model"]["rewards"]
        if all(isinstance(reward, str) for reward in rewards) and not settings["model"].get("episodes"):
            job["rewards"] = sorted(reward.rpartition(".")[2] for reward in rewards)
        if isinstance(train := settings["data"]["train"], str) and os.path.isfile(train):
            job["data"] = [os.path.realpath(train)]
    return job


def mark_export(folder: Path, saved: Mapping[str, Any]) -> None:
    """A run that records no job marked no folder. An export counts as its own if it is of that run's model."""
    model = saved["identity"]["name"]
    if saved["job"] or folders.export_owner(folder) or folder.resolve() == Path(model).resolve():
        return
    adapter = folder / "adapter_config.json"
    if adapter.exists():
        base = Path(str(files.read_json(adapter).get("base_model_name_or_path")))
        is_own = base.name == Path(model).name or base.parent == folder.resolve()
    else:
        is_own = files.read_json(folder / "config.json").get("architectures") == [saved["identity"]["architecture"]]
    if is_own:
        folders.mark_export(folder, saved["run"])

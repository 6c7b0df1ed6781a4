"""Whose a folder is. A run marks those that it writes to, and replaces nothing in any other."""

import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from lightning_grpo import files
from lightning_grpo.data.keys import decode_keys, encode_keys
from lightning_grpo.errors import SettingError
from lightning_grpo.model.export import MODEL_FILES

_EXPORT_MARK = ".lightning_grpo_export.json"
_RESULTS_MARK = ".lightning_grpo_results.json"
_RESULTS = ("config.yaml", "report.html", "completions.jsonl", "export")
_PROMPTS = ".lightning_grpo_prompts.json"


def _owner(mark: Path) -> str | None:
    content = files.read_json(mark)
    return content.get("run", content.get("job"))


def export_owner(folder: Path) -> str | None:
    """The id of the run that exports to this folder."""
    return _owner(folder / _EXPORT_MARK)


def exported_step(folder: Path) -> int | None:
    """The step whose export was the last to be finished in this folder."""
    return files.read_json(folder / _EXPORT_MARK).get("step")


def mark_export(folder: Path, run_id: str, step: int | None = None) -> None:
    files.write_text(folder / _EXPORT_MARK, json.dumps({"run": run_id, "step": step}))


def job_of_results(folder: Path) -> str | None:
    """The digest of the job whose report and config are in this folder."""
    return files.read_json(folder / _RESULTS_MARK).get("job")


def results_owner(folder: Path) -> str | None:
    """The id of the run whose folder this is."""
    return _owner(folder / _RESULTS_MARK)


def mark_results(folder: Path, run_id: str, job: str) -> None:
    files.write_text(folder / _RESULTS_MARK, json.dumps({"run": run_id, "job": job}))


def model_files(folder: Path) -> list[str]:
    """The weights and configs in a folder, which an export would replace."""
    names = sorted(path.name for path in folder.glob("*"))
    return [name for name in names if re.fullmatch(MODEL_FILES, name) and not name.startswith("chat_template")]


def claim_for_results(folder: Path, run_id: str, job: str, trains: bool) -> Path:
    """This folder, or else one inside it if it holds another run's results. A validation replaces none."""
    is_marked = (folder / _RESULTS_MARK).is_file()
    is_unknown = not is_marked and any((folder / name).exists() for name in _RESULTS)
    if not trains:
        if not is_unknown and not is_marked:
            files.write_text(folder / _RESULTS_MARK, "{}")  # or a fit would take its files for another run's
        return folder
    if is_unknown or results_owner(folder) not in (None, run_id):
        folder = folder / f"run-{run_id}"
    if results_owner(folder) is None:
        mark_results(folder, run_id, job)
    return folder


def check_writable(folder: Path, setting: str) -> None:
    """Tries the nearest folder that exists, and leaves nothing behind."""
    nearest = files.nearest_existing(folder)
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise SettingError(f"Cannot write to {folder}: {error.strerror} ({nearest}). Change {setting}.") from error


def lock(folder: Path, purpose: str, setting: str) -> BaseFileLock:
    """Keeps other runs out of a folder. The system frees the lock when the process dies."""
    check_writable(folder, setting)
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / f".{purpose}.lock", timeout=0, thread_local=False)
    try:
        held.acquire()
    except Timeout as error:
        raise SettingError(
            f"Another run is writing its {purpose} to {folder}. Wait for it to end, or give this one its own {setting}."
        ) from error
    return held


def refusal(folder: Path, run_id: str) -> str | None:
    """Why this run may not export to the folder."""
    if not model_files(folder) or export_owner(folder) == run_id:
        return None
    whose = "another run's model" if export_owner(folder) else "a model that this run did not write"
    found = ", ".join(model_files(folder)[:3])
    return f"{folder} holds {whose} ({found}), which an export would replace. Choose another folder, or empty that one."


def folder_beside(folder: Path, run_id: str) -> Path:
    """The folder for a model that may not go into this one."""
    folder = folder.resolve()
    return folder.with_name(f"{folder.name}-{run_id}")


def write_prompts(folder: Path, choices: dict[str, Any], trained: Iterable[int], chosen_on: Iterable[int]) -> None:
    """In an export: how its prompts were made, and the keys of those that it trained on or was chosen on."""
    record = {"choices": choices, "trained": encode_keys(trained), "chosen_on": encode_keys(chosen_on)}
    files.write_text(folder / _PROMPTS, json.dumps(record))


def read_prompts(folder: str) -> dict[str, Any]:
    record = files.read_json(Path(folder, _PROMPTS))
    keys = {name: set(decode_keys(record.get(name, "")).tolist()) for name in ("trained", "chosen_on")}
    return {"choices": record.get("choices", {})} | keys

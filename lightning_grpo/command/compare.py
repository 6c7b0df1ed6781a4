"""`compare`: scores several models on a job's held-out rows, with the same seeds."""

import gc
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, load_peft_weights
from transformers import AutoConfig

from lightning_grpo import files
from lightning_grpo.checkpoint import folders, storage
from lightning_grpo.checkpoint import format as checkpoints
from lightning_grpo.checkpoint.folders import read_prompts
from lightning_grpo.checkpoint.values import digest
from lightning_grpo.command.last import is_checkpoint, model_in
from lightning_grpo.command.served import Server, servers_among
from lightning_grpo.command.trainer import RunTrainer, make_trainer
from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.feed import Loader
from lightning_grpo.data.keys import decode_keys
from lightning_grpo.data.module import PromptDataModule
from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import SettingError, require, require_count, visible
from lightning_grpo.log import log
from lightning_grpo.memory.meter import empty_cache
from lightning_grpo.model import anatomy
from lightning_grpo.model.loading import OWN_BASE, ModelSource, hub_options, is_adapter, load_processor, meta_model
from lightning_grpo.module import GRPOModule
from lightning_grpo.objective.advantages import rewards_of
from lightning_grpo.plugin.trainers import collecting_into
from lightning_grpo.records import Group
from lightning_grpo.reporting.comparison import TITLE, Comparison, Scored
from lightning_grpo.reporting.entries import entries_of
from lightning_grpo.reporting.scores import ScoreTable
from lightning_grpo.reporting.settings import described, shareable
from lightning_grpo.rewards.scorer import Scoring, TrainerState
from lightning_grpo.rollout import TransformersRollout

_ON_ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto", "limit_val_batches": None}
_FOR_ANY_MODEL = ("dtype", "attn_implementation", "token", "cache_dir", "local_files_only")  # of `model_kwargs`
# A new adapter changes no output. With one, the weights stay frozen, in the dtype or the quantisation of their files.
_IDLE_ADAPTER = {"r": 1}
_MAY_DIFFER = (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, "README.md")  # as bytes, between adapters of one shape


@dataclass(frozen=True)
class _Terms:
    """What is the same for every model: the job's settings, with the rows and the seed of any checkpoint's run."""

    module: GRPOModule
    data: PromptDataModule
    run: RunTrainer
    seed: int
    data_state: dict[str, Any] | None

    def build(self, choices: dict[str, Any], *callbacks: L.Callback) -> tuple[GRPOModule, PromptDataModule, L.Trainer]:
        """`choices` say how a model's own run made its prompts."""
        module = self.module.for_scoring()
        module.seed = self.seed
        if module.rollout.separate_weights:  # it may be a server, whose weights are not ours to replace
            module.rollout = TransformersRollout()
        trainer = self.run.quiet(*callbacks, **_ON_ONE_DEVICE)
        data = self.data.twin(**choices)
        data.read_for(module.instance_id, has_episodes=module.episodes is not None)
        data.trainer = trainer  # so that the rows are checked only once the split is settled
        data.setup("validate")
        if self.data_state is not None:
            data.load_state_dict(self.data_state | ({"prompts": choices} if choices else {}))
        data.check(training=False)
        return module, data, trainer


def _terms(module: GRPOModule, data: PromptDataModule, run: RunTrainer, paths: list[str]) -> _Terms:
    states = []
    seeds = [] if module.seed is None else [module.seed]
    for path in filter(is_checkpoint, paths):
        require(not path.endswith(".gguf"), f"{path} is a GGUF file. Serve it with llama-server, and give that URL.")
        checkpoint = storage.read_checkpoint(path, weights=False)
        if (saved := checkpoints.header(checkpoint))["stage"] == "GRPO":
            seeds.append(saved["seed"])
        states.append(checkpoint.get(type(data).__qualname__))
    return _Terms(module, data, run, seeds[0] if seeds else torch.initial_seed(), next(filter(None, states), None))


def _options_for(name: str, job: ModelSource) -> dict[str, Any]:
    """`model_kwargs` for a model. Most of the job's apply only to its own, and some to what was made from that."""
    if name == job.name:
        return job.options
    kept = list(_FOR_ANY_MODEL)
    if os.path.isdir(name):
        kept.append("trust_remote_code")
        if is_adapter(name, {}):
            kept.append("quantization_config")
    return {key: value for key, value in job.options.items() if key in kept}


def _check_name(name: str, job: ModelSource) -> None:
    """Refuses a name that leads to no model, before any model is scored."""
    options = _options_for(name, job)
    try:
        if not is_adapter(name, options):
            AutoConfig.from_pretrained(name, **hub_options(options))
    except (OSError, ValueError) as error:
        cause = visible(str(error).splitlines()[0], 200)
        raise SettingError(
            f"{visible(shareable(name))} is no checkpoint, no model's folder, no hub name and no URL that begins with "
            f"http. Correct it. ({shareable(cause)})"
        ) from error


def _owner_of(path: str, job: GRPOModule) -> GRPOModule:
    """A module that names this model, or has loaded it."""
    if is_checkpoint(path):
        recorded = checkpoints.read_header(path)["source"]["model"]
        # A checkpoint holds no token, and no leave to run a repository's code.
        given = {"model_kwargs": job.source.options} if recorded == job.source.name and job.source.options else {}
        return GRPOModule.load_from_checkpoint(path, **given)
    options = _options_for(path, job.source)
    processor = job.processor if path == job.source.name else None
    lora = None if is_adapter(path, options) else dict(_IDLE_ADAPTER)
    return GRPOModule(path, processor=processor, model_kwargs=options, lora=lora)


def _scored(name: str, groups: list[Group], module: GRPOModule, record: dict[str, Any]) -> Scored:
    table = ScoreTable()
    rows = {}
    entries: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for group in groups:
        key = module.key_of(group.prompt.row)
        table.add(key, group, module.scorer.weights)
        rows[key] = group.prompt.row
        entries[key] += entries_of(group, "val", 0, module.scorer)
    require(any(table.scored.values()), f"No completion of {visible(name)} got a score. See lightning-grpo check.")
    table.trained = sorted(record["trained"] & rows.keys())
    return Scored(name, table, rows, entries, was_chosen_here=bool(record["chosen_on"] & rows.keys()))


def _prompts_of(path: str, data: PromptDataModule) -> dict[str, Any]:
    """What a checkpoint or an export records of its prompts."""
    if not is_checkpoint(path):
        return read_prompts(path)
    checkpoint = storage.read_checkpoint(path, weights=False)
    trained = set(decode_keys(checkpoints.header(checkpoint)["trained"]).tolist())
    choices = (checkpoint.get(type(data).__qualname__) or {}).get("prompts", {})
    known = {name: choices[name] for name in data.maker.choices if choices}
    return {"choices": known, "trained": trained, "chosen_on": set()}


def _all_but_weights(name: str) -> str:
    """Is equal for checkpoints, or for adapters' folders, that differ only in the values of their saved weights."""
    if is_checkpoint(name):
        saved = checkpoints.read_header(name)
        return digest([saved[key] for key in ("source", "identity", "changes", "tokenizer")])
    folder = Path(name)
    if not (folder / SAFETENSORS_WEIGHTS_NAME).is_file() or (folder / OWN_BASE).is_dir():
        return name
    config = json.loads((folder / CONFIG_NAME).read_text(encoding="utf-8"))
    if isinstance(config.get("target_modules"), list):  # peft writes a set, in any order
        config["target_modules"].sort()
    shapes = {key: list(weight.shape) for key, weight in load_peft_weights(name, device="cpu").items()}
    others = [path for path in sorted(folder.glob("[!.]*")) if path.is_file() and path.name not in _MAY_DIFFER]
    return digest([config, shapes, [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in others]])


def _score_models(paths: list[str], terms: _Terms) -> dict[str, Scored]:
    """They differ only in their weights, so one loaded model and its plans serve them all."""
    owner = _owner_of(paths[0], terms.module)
    scores: dict[str, Scored] = {}
    for path in paths:
        log.info("Scoring %s.", visible(shareable(path)))
        record = _prompts_of(path, terms.data)
        groups: list[Group] = []
        module, data, trainer = terms.build(record["choices"], collecting_into(groups))
        if scores:
            if is_checkpoint(path):
                owner.load_state_dict(storage.read_checkpoint(path)["state_dict"], strict=False)
            else:
                owner.model.load_adapter(path, owner.model.active_adapter, is_trainable=True)
                owner.loaded_policy().network.weights_changed()
            module.rollout = owner.rollout
        module.source = owner.source
        module.take_policy_from(owner)
        trainer.validate(module, data, verbose=False)
        scores[path] = _scored(path, groups, module, record)
        owner = module
    return scores


def _score_server(server: Server, terms: _Terms) -> Scored:
    """The job's own tokenizer tells which prompts are too long, and gives the rewards their `completion_ids`."""
    log.info("Scoring %s.", visible(shareable(server.name)))
    module, data, trainer = terms.build({})
    scorer = module.scorer
    sampling = module.val_sampling
    outline = module.source.model if module.source.name is None else meta_model(module.source)
    processor = load_processor(module.processor, outline, module.source)
    encoder = PromptEncoder(processor, anatomy.transformer_of(outline), stop_ids=frozenset())
    scorer.place(trainer.strategy.root_device, ranks=1)
    batches = Loader(data.feeds["val"], data.val_batch_size or data.batch_size, Ranks(), restart=True)
    groups = []
    try:
        for batch in batches:
            for row in batch.rows:
                scorer.check_columns(row, with_metrics=False)
            prompts = [encoder(row, sampling.max_new_tokens) for row in batch.rows]
            some = server.groups([prompt for prompt in prompts if prompt], sampling, terms.seed, encoder)
            Scoring(scorer, TrainerState(), with_metrics=False).finish(some, check=lambda: None)
            groups += some
    finally:
        scorer.caller.pause()
    for group in groups:
        group.rewards = rewards_of(group, scorer.weights)
    return _scored(server.name, groups, module, {"trained": set(), "chosen_on": set()})


def _paths(names: Sequence[str | Path], module: GRPOModule, data: PromptDataModule, run: RunTrainer) -> dict[str, str]:
    """Where each named model is. Without names: the run's base, its warm start and its latest."""

    def latest() -> str:
        last = module.latest_results.checkpoint or run.find_last(module, data)
        require(last is not None, "This run has no checkpoint here. Train it, or name the models to compare.")
        return str(last)

    if names:
        is_last = {"last", "last.ckpt"} - set(os.listdir())
        return {name: latest() if name in is_last else model_in(name) for name in map(str, names)}
    last = latest()
    saved = checkpoints.read_header(last)
    warm_start = saved["command"].get("warm_start", "")
    stages = {
        "base": saved["source"]["model"],
        "warm start": warm_start if is_checkpoint(warm_start) else "",
        "last": last,
    }
    return {name: path for name, path in stages.items() if path}


def compare(
    module: GRPOModule,
    data: PromptDataModule,
    models: Sequence[str | Path] = (),
    output: str | Path | None = None,
    api_key: dict[str, str] | str | None = None,
    requests: int = 8,
    **arguments: Any,
) -> dict[str, Any]:
    """Score several models on a job's held-out rows, and say which differences are beyond noise.

    Args:
        module: Gives the rewards and the sampling.
        data: Gives the held-out rows.
        models: Hub names, folders, checkpoints, "last" or servers' URLs. By default the run's stages.
        output: A JSON file for the figures. A page goes beside it.
        api_key: A server's key, or one for each URL.
        requests: How many a server gets at once.
        arguments: Those of `make_trainer`.
    """
    require(not isinstance(models, str), "compare takes a list of models. Put this one in a list.")
    require(bool(module.scorer.weights), "compare scores by the job's rewards, and it has none. Add one.")
    require_count("requests", requests)
    if output is not None:
        output = Path(output).expanduser()
        is_json = output.suffix == ".json" and not output.is_dir()
        require(is_json, f"output={output} must name a file that ends in .json.")
        require(_is_free(output, '"models": ['), f"output={output} holds something else. Give another name.")
        folders.check_writable(output.parent, "output")
    run = make_trainer(**arguments)
    run.name_start(module)
    paths = _paths(models, module, data, run)
    terms = _terms(module, data, run, list(paths.values()))
    servers = servers_among(list(paths.values()), api_key, requests)
    plays = module.episodes is not None
    require(not (servers and plays), "A server cannot play this job's episodes. Compare the model's folder instead.")
    terms.build({})
    alike = defaultdict(list)
    for path in dict.fromkeys(paths.values()):
        if path in servers:
            servers[path].connect()
        elif not is_checkpoint(path):
            _check_name(path, module.source)
        alike[path if path in servers else _all_but_weights(path)].append(path)

    scores: dict[str, Scored] = {}
    try:
        for key, members in alike.items():
            scores |= {key: _score_server(servers[key], terms)} if key in servers else _score_models(members, terms)
            gc.collect()  # a Trainer and its module refer to each other, and the next model needs their memory
            empty_cache()
    finally:  # after a failure too, for the models that are done
        scored = [replace(scores[path], name=shareable(name)) for name, path in paths.items() if path in scores]
        figures = _publish(Comparison(scored, module.scorer.weights), terms, output) if scored else {}
    return figures


def _is_free(path: Path, sign: str) -> bool:
    """Whether there is no such file, or one that `compare` wrote."""
    return not path.exists() or (path.is_file() and sign.encode() in path.read_bytes()[:2000])


def _publish(comparison: Comparison, terms: _Terms, output: Path | None) -> dict[str, Any]:
    print(f"\n{comparison}")
    figures = comparison.as_json()
    if output is not None:
        shown = {"rewards": comparison.weights, "val_sampling": terms.module.val_sampling, "seed": terms.seed}
        page = output.with_suffix(".html" if _is_free(output.with_suffix(".html"), TITLE) else ".compare.html")
        files.write_text(output, json.dumps(figures, indent=1))
        files.write_text(page, comparison.as_page({"model": described(shown)}))
        print(f"The figures are in {output}, and the rows won and lost in {page}.")
    return figures

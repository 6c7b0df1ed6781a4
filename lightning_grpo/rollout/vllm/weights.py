"""The policy's weights in the forms that vLLM reads, and their three ways to a server. All ranks must call each."""

import copy
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file
from torch import Tensor

from lightning_grpo import files
from lightning_grpo.model import anatomy, origin, quantisation
from lightning_grpo.model.export import merged
from lightning_grpo.model.loading import PLAIN_INITS, chooses_files
from lightning_grpo.model.weights import full_weights, host_state, in_checkpoint_form, name_without_adapter
from lightning_grpo.rollout.base import RolloutContext
from lightning_grpo.rollout.vllm.client import Server, Unavailable

_BEYOND_VLLM = ("use_dora", "lora_bias", "modules_to_save", "target_parameters", "alpha_pattern", "rank_pattern")


def adapter_travels_alone(model: Any) -> bool:
    """Whether vLLM can apply this adapter. It ignores some kinds in silence, so only plain LoRA counts."""
    if not isinstance(model, PeftModel):
        return False
    config = model.active_peft_config
    base = anatomy.transformer_of(model)
    in_layers = {weight for layer in anatomy.layers_of(base) for weight in layer.parameters()}
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    return (
        type(config) is LoraConfig
        and config.init_lora_weights in PLAIN_INITS
        and not any(getattr(config, name) for name in _BEYOND_VLLM)
        and all(".lora_" in name and weight in in_layers for name, weight in trained)
    )


def write_adapter(model: Any, folder: Path, write: bool) -> None:
    state = host_state(model, write, trainable_only=True)
    if write:
        model.save_pretrained(str(folder), state_dict=state, save_embedding_layers=False)
        files.apply_umask(folder)  # a server may run as another user


def files_fit(model: Any, options: dict[str, Any]) -> bool:
    """Whether the files that an engine finds under the model's name, and what each sync sends, give its weights."""
    if chooses_files(options) or origin.was_resized(model, options):
        return False
    if adapter_travels_alone(model):
        return not origin.has_edited_weights(model, options)
    stored = origin.stored_config(model, options)
    return not (stored and quantisation.settings_in(stored))  # whole weights do not fit quantised layers


def engine_can_read_files(model: Any, options: dict[str, Any]) -> bool:
    has_files = origin.stored_config(model, options) is not None
    return files_fit(model, options) and has_files and not origin.config_overrides(model, options)


def checkpoint_weights(model: Any) -> Iterator[dict[str, Tensor]]:
    """Every weight, a tied head included: vLLM's reload spoils any that it is not given."""
    base = anatomy.transformer_of(model)
    source = merged(model, host_state(model, True, dtype=torch.float32)) if isinstance(model, PeftModel) else model
    return in_checkpoint_form(base, ((name, value) for name, _, value in full_weights(source)))


def write_weights(parts: Iterator[dict[str, Tensor]], folder: Path, write: bool, dtype: torch.dtype | None) -> None:
    for index, part in enumerate(parts):
        if write:
            folder.mkdir(parents=True, exist_ok=True)
            dtypes = {name: dtype if dtype and value.ndim > 1 else value.dtype for name, value in part.items()}
            copies = {name: value.to("cpu", dtypes[name], copy=True).contiguous() for name, value in part.items()}
            path = folder / f"part-{index:05}.safetensors"
            save_file(copies, path, {"format": "pt"})
            files.apply_umask(path)


def write_base_model(model: Any, processor: Any, folder: Path) -> None:
    """For a model that its files do not hold: the same without its adapter."""
    base = anatomy.transformer_of(model)
    bare = ((plain, value) for name, _, value in full_weights(base) if (plain := name_without_adapter(name)))
    write_weights(in_checkpoint_form(base, bare), folder, True, None)
    config = copy.deepcopy(base.config)
    vars(config).pop("quantization_config", None)
    config.architectures = anatomy.architectures_of(base)
    config.save_pretrained(folder)
    processor.save_pretrained(folder)


class WeightSync(ABC):
    routes: tuple[str, ...] = ("/pause", "/resume", "/weight_info", "/update_weight_version")

    def __init__(self, context: RolloutContext, root: Path) -> None:
        self.context = context
        self.first = context.ranks.rank == 0
        self.folder = context.ranks.gather(root.absolute() / f"lightning-grpo-{uuid.uuid4().hex[:12]}")[0]
        self.count = 0
        self._half_done: set[Server] = set()

    @property
    def version(self) -> str:
        return f"{self.folder.name}-{self.count}"

    @property
    def path(self) -> Path:
        return self.folder / str(self.count)

    def snapshot(self) -> None:
        """Takes the policy's weights as they are now. All ranks must call it."""
        self.discard()
        self.count += 1
        self._write()

    def discard(self) -> None:
        if self.first and self.folder.exists():
            shutil.rmtree(self.folder)

    @abstractmethod
    def _write(self) -> None: ...

    def model_on(self, server: Server) -> str:
        return server.model

    def _version_on(self, server: Server) -> str:
        with server.reading("/weight_info"):
            return server.get("/weight_info")["weight_version"]

    def has_reached(self, server: Server) -> bool:
        return server not in self._half_done and self._version_on(server) == self.version

    def deliver(self, server: Server) -> None:
        """The stamp goes first, so that a restart at any later moment wipes it along with the weights."""
        self._half_done.add(server)
        server.call("/pause?mode=abort&clear_cache=true")  # the prefix, image and encoder caches
        server.call("/update_weight_version", {"new_version": self.version})
        self._load(server)
        server.call("/resume")
        self._half_done.remove(server)

    def _load(self, server: Server) -> None:
        server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(self.path)}})

    def withdraw(self, server: Server) -> None:  # noqa: B027
        """Frees what a server keeps for this run."""


class FolderSync(WeightSync):
    routes = (*WeightSync.routes, "/collective_rpc")

    def _write(self) -> None:
        policy = self.context.policy
        write_weights(checkpoint_weights(policy.model), self.path, self.first, policy.network.autocast)


class AdapterSync(WeightSync):
    """Each version has a name of its own, which keeps its entries in the server's caches apart too."""

    routes = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")

    def _write(self) -> None:
        write_adapter(self.context.policy.model, self.path, self.first)

    def _loaded(self, server: Server) -> list[str]:
        with server.reading("/v1/models"):
            return [card["id"] for card in server.get("/v1/models")["data"] if card["id"].startswith(self.folder.name)]

    def model_on(self, server: Server) -> str:
        return self.version

    def has_reached(self, server: Server) -> bool:
        return self.version in self._loaded(server)

    def deliver(self, server: Server) -> None:
        self.withdraw(server, keep=self.version)
        adapter = {"lora_name": self.version, "lora_path": str(self.path), "load_inplace": True}
        server.call("/v1/load_lora_adapter", adapter)

    def withdraw(self, server: Server, keep: str = "") -> None:
        for name in set(self._loaded(server)) - {keep}:
            server.call("/v1/unload_lora_adapter", {"lora_name": name})


class NCCLSync(WeightSync):
    """Rank 0 broadcasts to each server's workers, through vLLM's own weight-transfer engine."""

    routes = (*WeightSync.routes, "/init_weight_transfer_engine", "/update_weights")

    def __init__(self, context: RolloutContext, root: Path) -> None:
        super().__init__(context, root)
        self._state: dict[str, Tensor] = {}
        self._senders: dict[Server, tuple[Any, str]] = {}  # with the version that each last sent

    def _write(self) -> None:
        self._state = {}
        for part in checkpoint_weights(self.context.policy.model):
            if self.first:  # gathered shards wait in host memory; whole weights are not copied
                self._state |= {k: v.cpu() if self.context.policy.sharded else v for k, v in part.items()}

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """All that vLLM's `ModuleSource` asks of a module."""
        return ((name, value.to(self.context.policy.network.device)) for name, value in self._state.items())

    def deliver(self, server: Server) -> None:
        if not self.first:
            raise Unavailable(f"The server at {server.url} has restarted, and only rank 0 can send it the weights.")
        if server in self._senders and self._senders[server][1] != self._version_on(server):
            del self._senders[server]  # it has restarted, and is in no group of ours
        # This runs in a thread of its own, whose device would be the first, whichever the trainer's is.
        with torch.accelerator.device_index(self.context.policy.network.device.index):
            super().deliver(server)

    def _load(self, server: Server) -> None:
        from vllm.distributed.weight_transfer.base import ModuleSource
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
        from vllm.utils.network_utils import get_ip, get_open_port

        sender, _ = self._senders.pop(server, (None, None))
        if sender is None:
            size = 1 + server.get("/get_world_size")["world_size"]
            meeting = NCCLTrainerInitInfo(master_address=get_ip(), master_port=get_open_port(), world_size=size, rank=0)
            sender = WeightTransferTrainerFactory.trainer_init(meeting, client=server, source=ModuleSource(self))
        sender.send_weights()
        self._senders[server] = sender, self.version

"""A vLLM engine in each rank's own process."""

import inspect
import shutil
import tempfile
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_grpo.errors import EngineError, require
from lightning_grpo.model import anatomy
from lightning_grpo.ops.precision import kept_matmul_precision
from lightning_grpo.ops.shadow import environment_variables
from lightning_grpo.records import Completion, Request
from lightning_grpo.rollout.base import RolloutContext, Sampling
from lightning_grpo.rollout.vllm import weights
from lightning_grpo.rollout.vllm.common import FLOAT32_HEAD, INSTALL, Output, VLLMBase, check_version, lora_room

_FIXED = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "logprobs_mode")


def _launcher_variables(context: RolloutContext) -> AbstractContextManager[None]:
    """vLLM reads its place among the ranks from the variables that torchrun sets, and Lightning does not."""
    device = context.policy.network.device.index or 0
    alone = {} if dist.is_initialized() else {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_network_port()}
    return environment_variables(RANK=context.ranks.rank, WORLD_SIZE=context.ranks.size, LOCAL_RANK=device, **alone)


def _output(output: Any) -> Output:
    own = [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]
    likeliest = [[entry.logprob for entry in step.values()] for step in output.logprobs]
    return Output(output.token_ids, own, likeliest, output.finish_reason)


class VLLMRollout(VLLMBase):
    """Samples from a vLLM engine on each rank's own device. It lives on from one call of the Trainer to the next.

    Args:
        gpu_memory_utilization: The share of the device that the engine takes while it is awake.
        sleep: Free the engine's memory during the update. By default wherever the device allows it.
        engine_kwargs: For `vllm.LLM`, such as max_model_len.
        sampling_kwargs: For `vllm.SamplingParams`, beyond what `Sampling` sets.
        max_gap: The mean distance from the trainer's log-probs that stops the run. By default five times the first
            one, and at least 0.05.
    """

    def __init__(
        self,
        gpu_memory_utilization: float = 0.3,
        sleep: bool | None = None,
        engine_kwargs: dict[str, Any] | None = None,
        sampling_kwargs: dict[str, Any] | None = None,
        max_gap: float | None = None,
    ) -> None:
        super().__init__(sampling_kwargs, max_gap)
        require(0 < gpu_memory_utilization <= 1, "gpu_memory_utilization must be above 0 and at most 1.")
        self.gpu_memory_utilization = gpu_memory_utilization
        self.sleep = sleep
        self.engine_kwargs = engine_kwargs or {}
        fixed = [name for name in _FIXED if name in self.engine_kwargs]
        require(not fixed, f"engine_kwargs must not set {', '.join(fixed)}. For a parallel one, use VLLMServerRollout.")
        self.llm: Any = None
        self._adapter: Any = None
        self._asleep = False

    def check(self, sampling: Sampling, corrected: bool) -> None:
        super().check(sampling, corrected)
        if find_spec("vllm") is None:
            raise EngineError(f"VLLMRollout needs vLLM, which is not installed. Run: {INSTALL}")
        import vllm

        check_version(vllm.__version__, "The installed vLLM")
        known = [*inspect.signature(vllm.LLM.__init__).parameters, *(item.name for item in fields(vllm.EngineArgs))]
        self.check_known("engine_kwargs", self.engine_kwargs, known)
        self.check_known("sampling_kwargs", self.sampling_kwargs, vllm.SamplingParams.__struct_fields__)

    def setup(self, context: RolloutContext) -> None:
        if self.llm is not None:
            require(context.policy.model is self.context.policy.model, "Give each module a VLLMRollout of its own.")
        super().setup(context)
        if isinstance(room := self.engine_kwargs.get("max_model_len"), int) and 0 < room < context.max_length:
            raise EngineError(f"max_model_len is {room}, and the longest prompt needs {context.max_length}. Raise it.")
        if self.llm is None:
            import vllm

            context.folder.mkdir(parents=True, exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(prefix=".lightning-grpo-", dir=context.folder.absolute())
            # It reseeds everything, and sets the precision of float32 matmuls for the whole process.
            with _launcher_variables(context), isolate_rng(), kept_matmul_precision(), torch.inference_mode(False):
                arguments = self._engine_arguments(context) | self.engine_kwargs
                if not callable(overrides := arguments.get("hf_overrides") or {}):
                    arguments["hf_overrides"] = FLOAT32_HEAD | overrides
                self.llm = vllm.LLM(**arguments)
            self.rest()

    def _engine_arguments(self, context: RolloutContext) -> dict[str, Any]:
        from vllm.platforms import current_platform

        model = context.policy.model
        network = context.policy.network
        own = Path(self._folder.name, "model")
        reads_files = all(context.ranks.gather(weights.engine_can_read_files(model, context.model_kwargs)))
        if not reads_files:
            weights.write_base_model(model, context.processor, own)
        can_sleep = current_platform.is_sleep_mode_available()
        self._sleeps = can_sleep if self.sleep is None else self.sleep
        half = None if network.device.type == "cpu" else "auto"  # vLLM's GPU kernels are made for half precision
        arguments: dict[str, Any] = {
            "model": network.base.name_or_path if reads_files else str(own),
            "dtype": network.autocast or half or network.base.get_input_embeddings().weight.dtype,
            "distributed_executor_backend": "external_launcher",
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "enable_sleep_mode": self._sleeps and can_sleep,
            "logprobs_mode": "processed_logprobs",  # the default leaves the temperature out
            "generation_config": "vllm",
            "seed": 0,
        }
        if Path(arguments["model"]).is_dir():  # which may hold no tokenizer, or another one
            context.processor.save_pretrained(own)
            arguments["tokenizer"] = str(own)
        if context.max_length:  # the longest prompt was found by its characters, so leave some room
            roomy = context.max_length * 3 // 2 + 256
            arguments["max_model_len"] = min(roomy, anatomy.context_length(network.base.config) or roomy)
        if self._adapter_only:
            arguments |= {"enable_lora": True, "max_lora_rank": lora_room(model)}
        passed_on = {"revision": "revision", "trust_remote_code": "trust_remote_code", "token": "hf_token"}
        return arguments | {passed_on[key]: value for key, value in context.model_kwargs.items() if key in passed_on}

    def _wake(self, *tags: str) -> None:
        if self._asleep and self.context.policy.network.device.type != "cpu":
            torch.accelerator.empty_cache()
        if self._asleep:
            for tag in tags:
                self.llm.wake_up([tag])

    def sync(self) -> None:
        model = self.context.policy.model
        self._wake("weights")
        if self._adapter_only:
            from vllm.lora.request import LoRARequest

            earlier = self._adapter
            number = self._adapter.lora_int_id + 1 if self._adapter else 1
            folder = Path(self._folder.name, f"adapter-{number}")
            weights.write_adapter(model, folder, write=True)
            self._adapter = LoRARequest(folder.name, number, str(folder))  # under its old id, the old one would stay
            if earlier is not None:
                self.llm.llm_engine.remove_lora(earlier.lora_int_id)
                shutil.rmtree(earlier.lora_path)
        else:
            named = (pair for part in weights.checkpoint_weights(model) for pair in part.items())
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": named})
            deque(named, 0)  # under FSDP2 the other ranks wait for each one
        self._wake("kv_cache")
        self._asleep = False
        self.llm.reset_mm_cache()
        self.llm.llm_engine.reset_encoder_cache()
        if not self.llm.reset_prefix_cache(reset_running_requests=True):
            raise EngineError("vLLM cannot reset its prefix cache. Set enable_prefix_caching=False in engine_kwargs.")

    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        from vllm import SamplingParams

        self._wake("weights", "kv_cache")
        self._asleep = False
        prompts: list[dict[str, Any]] = [{"prompt_token_ids": self.prompt_ids(request)} for request in requests]
        for prompt, request in zip(prompts, requests, strict=True):
            if request.prompt.images is not None:
                prompt["multi_modal_data"] = {"image": [load() for load in request.prompt.row.images]}
        limit = self.longest_sequence()
        quick = {"detokenize": bool(sampling.stop_strings) or any(r.stop for r in requests)}
        settings = [SamplingParams(**quick | self.parameters(request, sampling, limit)) for request in requests]
        with isolate_rng():
            results: Any = prompts and self.llm.generate(prompts, settings, use_tqdm=False, lora_request=self._adapter)
        groups = []
        for request, result in zip(requests, results, strict=True):
            outputs = list(map(_output, result.outputs))
            groups.append(self.completions(request, sampling, result.prompt_token_ids, outputs))
        self.context.progress(sum(len(completion.ids) for group in groups for completion in group))
        return groups

    def longest_sequence(self) -> int:
        return self.llm.model_config.max_model_len

    def rest(self) -> bool:
        if self.llm is None or not self._sleeps or self._asleep:
            return False
        self.llm.sleep(level=1 if self._adapter_only else 2)  # level 1 keeps the weights in host memory, 2 drops them
        self._asleep = True
        return not self._adapter_only

    def reserved_bytes(self, phase: str) -> int:
        device = self.context.policy.network.device
        if device.type == "cpu":  # its cache is allocated, but takes no memory until it is written
            return self.engine_kwargs.get("kv_cache_memory_bytes", 0)
        awake = self.gpu_memory_utilization * torch.accelerator.get_memory_info(device)[1]
        return int(awake) if self._sleeps and phase == "generation" else 0

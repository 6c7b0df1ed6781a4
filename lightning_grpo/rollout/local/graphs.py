"""Records a decoding step once and replays it, where that is seen to give the eager step's result."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_grpo.errors import REFUSALS, reason_to_step_aside
from lightning_grpo.log import log
from lightning_grpo.rollout.local.experts import experts_of, groups_on_device
from lightning_grpo.rollout.local.step import DecodingStep

Replay = Callable[[], Any]
Recorder = Callable[[DecodingStep, Any], Replay]
aten = torch.ops.aten


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class CudaGraph:
    """The graphs of a batch never run at once and leave nothing in their memory, so a sibling lends its pool."""

    def __init__(self, step: DecodingStep, sibling: "CudaGraph | None") -> None:
        self.graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(step.network.device)
        pool = None if sibling is None else sibling.graph.pool()
        # The outer context restores the stream if the capture fails. Other threads, such as NCCL's, may use CUDA.
        with torch.cuda.stream(stream), torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"):
            step()

    def __call__(self) -> None:
        self.graph.replay()


RECORDERS: dict[str, Recorder] = {"cuda": CudaGraph}


class CaptureChecker(TorchDispatchMode):
    """Notes the first operation that a graph cannot hold. A capture that fails can leave CUDA in a bad state."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.found: str | None = None

    def _fault(self, func: Any, args: Any, result: Any) -> str | None:
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if func is aten.index.Tensor or func.overloadpacket in (aten.index_put_, aten.index_put):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif "grouped_mm" in func.__name__:
            waits = not groups_on_device(args[1])
        else:
            waits = bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags))
        if waits:
            return "waits for the device"
        copies = func in (aten._to_copy.default, aten.copy_.default)
        on_host = any(x.device != self.device and (x.ndim or copies) for x in tensors)
        return "takes a tensor from the host" if on_host or func is aten.lift_fresh.default else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found is None and (fault := self._fault(func, args, result)):
            self.found = f"its {func.overloadpacket.__name__} {fault}"
        return result


@dataclass
class Capture:
    """What a decoder has learnt about capturing its model's step. It outlives the graphs."""

    obstacles: dict[Hashable, str | None] = field(default_factory=dict)
    failure: str | None = None
    proven: set[Hashable] = field(default_factory=set)  # the steps whose replay has matched the eager step
    warns: bool = False  # the start-up says what it has found in its own line

    @property
    def why_not(self) -> str | None:
        return self.failure or next(filter(None, self.obstacles.values()), None)


def _assign(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


class Replayed:
    """A step that runs eagerly once, is recorded and compared in its second pass, and is then replayed.

    One that was proven in an earlier rollout is recorded at once.
    """

    def __init__(self, step: DecodingStep, capture: Capture | None, key: Hashable, siblings: list["Replayed"]) -> None:
        self.step = step
        self.capture = capture
        self.key = key
        self.replay: Replay | None = None
        self._calls = 0
        self._sibling = next((other.replay for other in siblings if other.replay is not None), None)

    def __call__(self) -> None:
        self._calls += 1
        capture = self.capture
        if capture is None or capture.failure or self._calls != (1 if self.key in capture.proven else 2):
            (self.replay or self.step)()
            return
        known = capture.why_not
        self._try_to_record(capture)
        if capture.warns and capture.why_not != known and self.step.network.device.type in RECORDERS:
            rows = self.step.shape.rows
            log.warning("At %d completions decoding is not captured, and so is slower: %s.", rows, capture.why_not)

    def _try_to_record(self, capture: Capture) -> None:
        """Whatever comes of that, the rows advance by one pass."""
        step = self.step
        network = step.network
        record = RECORDERS.get(network.device.type)
        # The experts' kernel depends on the tokens in a pass.
        kind = len(network.layers), any(experts_of(network.layers)) and step.shape.rows * step.shape.width
        is_new = kind not in capture.obstacles and (record is not None or not capture.obstacles)
        before = [tensor.clone() for tensor in step.changes] if record or is_new else []
        if is_new:
            with CaptureChecker(network.device) as obstacles:
                step(fused=False)  # compiled code hides its operations
            capture.obstacles[kind] = obstacles.found
            _assign(step.changes, before)
        if record is not None and capture.obstacles[kind] is None:
            capture.failure = self._record(record, before, compares=self.key not in capture.proven)
            if capture.failure is None:
                capture.proven.add(self.key)
                return
            _assign(step.changes, before)
        step()

    def _record(self, record: Recorder, before: list[Tensor], compares: bool) -> str | None:
        """Runs the pass by a replay. Returns why that failed, if it did."""
        step = self.step
        eager = []
        if compares:
            step()
            eager = [tensor.clone() for tensor in step.outputs]
        try:
            _assign(step.changes, before)
            replay = record(step, self._sibling)
            _assign(step.changes, before)
            replay()
        except REFUSALS as error:
            return reason_to_step_aside(error, "the capture")
        if not all(torch.allclose(a, b, 0, 1e-5, equal_nan=True) for a, b in zip(step.outputs, eager, strict=False)):
            return "a replay differs from the eager step"
        self.replay = replay
        return None

"""One forward pass of the model, which stops at the hidden states."""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_grpo.model import anatomy, attention, compat, fusion, lean, savings
from lightning_grpo.model.dtypes import HALF, default_float32
from lightning_grpo.model.fusion import StackedAdapters
from lightning_grpo.model.head import Head
from lightning_grpo.model.mixers import Mixers
from lightning_grpo.model.rope import Rope
from lightning_grpo.model.routing import Routing
from lightning_grpo.model.traced_attention import TRACED
from lightning_grpo.model.vision import Vision
from lightning_grpo.ops.devices import send
from lightning_grpo.ops.precision import autocast_to
from lightning_grpo.ops.shadow import shadow, with_forwards
from lightning_grpo.records import Prompt
from lightning_grpo.settings import Sizes


class Network:
    """Runs a transformers model and leaves no trace on it. A forward pass needs `running()` around it."""

    def __init__(self, model: Any, sizes: Sizes, autocast: torch.dtype | None, router_loss: bool) -> None:
        self.base = anatomy.transformer_of(model)
        self.sizes = sizes
        self.autocast = autocast
        self.router_loss = router_loss
        self.layers = anatomy.layers_of(self.base)
        self.mlps = anatomy.mlps_of(self.layers)
        self.vision = Vision(self.base)
        self._tower = list(anatomy.tower_of(self.base).values())
        self.head = Head()
        self.rope = Rope(self.base.config, anatomy.text_modules(self.base))
        self.routing: Routing | None = None  # with `replay_routing`
        self.fused: fusion.FusedUpdate | None = None
        self.mixers: Mixers | None = None  # a hybrid's, where they can run on a pack
        sources = {type(module).__module__ for layer in self.layers for module in layer.modules()}
        self.fla_sources = sorted(filter(compat.own_code, sources)) if "fla" in sys.modules else []
        self.takes_fla = False  # in a layout's passes
        self.packs_images = False  # several prompts with images have been seen to share a pass
        self.can_slice = True  # its MLPs treat each token alone
        self.gathered_dtype: torch.dtype | None = None  # of the layers under FSDP2, if not as they are stored
        self.weights_version = 0  # counts the optimizer's steps and the loads, so that an engine knows when it is stale
        self._gated = list(filter(lean.is_gated, (module for layer in self.layers for module in layer.modules())))
        self.eager_attention = False  # known once it is running
        self._configs = anatomy.text_configs(self.base)
        self._cache_argument = compat.cache_argument(self.base)
        self._parameters = set(inspect.signature(self.base.forward).parameters)

    @property
    def device(self) -> torch.device:
        return next(self.base.parameters()).device

    @property
    def own_attention(self) -> str:
        return self.base.config.get_text_config(decoder=True)._attn_implementation

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.autocast or self.base.get_input_embeddings().weight.dtype

    @property
    def has_half_precision(self) -> bool:
        return self.autocast is not None or any(weight.dtype in HALF for weight in self.base.parameters())

    def variant(self, **changes: Any) -> Self:
        """The same weights with another head or other sizes, for a check or a measurement."""
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def sized(self, **changes: Any) -> Self:
        return self.variant(sizes=replace(self.sizes, **changes))

    @property
    def slices_mlps(self) -> bool:
        may_slice = self.can_slice and bool(self.mlps) and not self.router_loss and self.routing is None
        return may_slice and bool(self.sizes.mlp_slice_tokens)

    @property
    def usable_fusion(self) -> fusion.FusedUpdate | None:
        """What a layout's passes run through. A loop over an MLP's slices would compile anew for each count."""
        fused = self.fused
        if fused is None or fused.failure is not None or fusion.has_hooks(fused.modules):
            return None
        return None if self.slices_mlps and not isinstance(fused, fusion.FusedParts) else fused

    def weights_changed(self) -> None:
        self.weights_version += 1
        self.vision.weights_changed()

    def _needs_repeated_keys(self) -> bool:
        """Given grouped heads in float32, CUDA's SDPA takes a kernel that stores every score."""
        exposed = self.device.type in attention.FLASH_DEVICES and self.compute_dtype == torch.float32
        return exposed and self.own_attention == "sdpa" and self.base._supports_attention_backend

    @contextmanager
    def running(self, implementation: str | None = None, autocast: bool = True, fuse: bool = False) -> Iterator[None]:
        """Around a whole phase, with its backward passes, which recompute layers. `fuse` is for a layout's passes."""
        with self.patched(implementation, torch.is_grad_enabled(), fuse), self.precision(autocast):
            yield

    @contextmanager
    def precision(self, autocast: bool = True) -> Iterator[None]:
        with default_float32(), autocast_to(self.device, self.autocast if autocast else None):
            yield

    @contextmanager
    def patched(self, implementation: str | None, training: bool, fuse: bool = False) -> Iterator[None]:
        """The changes to the model for one phase: dropout off, our attention, the hook, and the ways to save memory."""
        with ExitStack() as stack:
            for module in self.base.modules():
                if module.training:
                    module.training = False
                    stack.callback(setattr, module, "training", True)
            fused = self.usable_fusion if fuse else None
            whole_layers = fused is not None and not isinstance(fused, fusion.FusedParts)
            self._patch_attention(stack, TRACED if whole_layers else implementation)
            if fused is None:
                halved = self._gated if training and not (self.sizes.recomputes or self.sizes.mlp_slice_tokens) else []
                stack.enter_context(with_forwards(dict(lean.forwards(self.layers + self._tower, halved))))
            else:
                self._fuse_layers(stack, fused)
            if self.mixers is not None and implementation == attention.ROUTED:
                stack.enter_context(self.mixers.routed(self.autocast))
            if not (self.takes_fla and fuse):
                stack.enter_context(compat.without_fla(self.fla_sources))
            stack.enter_context(self.rope.by_row())
            if self.routing is not None:  # a layout's passes replay what the engine's have recorded
                stack.enter_context(self.routing.replaying() if fuse else self.routing.recording())
            self._save_memory(stack, training)
            if self.head.hook is not None:
                stack.enter_context(self.head.hook.install())
            yield

    def _patch_attention(self, stack: ExitStack, implementation: str | None) -> None:
        if self.own_attention not in (attention.ROUTED, TRACED):
            self.eager_attention = self.own_attention == "eager" or not self.base._supports_sdpa
        if implementation is None and self._needs_repeated_keys():
            implementation = attention.OUR_SDPA
        stack.enter_context(attention.without_cudnn())
        if implementation is not None:
            for config in self._configs:
                stack.enter_context(shadow(config, _attn_implementation_internal=implementation))

    def _fuse_layers(self, stack: ExitStack, fused: fusion.FusedUpdate) -> None:
        gated = [mlp for mlp in self._gated if mlp not in fused.modules]
        plain = lean.forwards(self.layers + self._tower, gated)
        forwards = {module: fusion.StandIn(forward).forward for module, forward in plain}
        in_mixers = {inner for mixer in (self.mixers.modules if self.mixers else ()) for inner in mixer.modules()}
        for owner in fused.modules:
            adapters = StackedAdapters(owner, in_mixers, self.compute_dtype, may_narrow=self.autocast is not None)
            stack.enter_context(shadow(owner, stacked_adapters=adapters))
            forwards |= adapters.forwards
        stack.enter_context(with_forwards(forwards))
        stack.enter_context(fused.in_place())

    def _save_memory(self, stack: ExitStack, training: bool) -> None:
        sizes = self.sizes
        if sizes.mlp_slice_tokens and self.slices_mlps:
            stack.enter_context(savings.wrapped(self.mlps, partial(savings.sliced, sizes.mlp_slice_tokens)))
        if not training:
            return
        if sizes.recomputes:
            stack.enter_context(savings.wrapped(self.layers, savings.recomputed))
        if sizes.offload_activations:
            stack.enter_context(savings.offloaded(self.device))

    def positions(self, prompt: Prompt, extra: int) -> Tensor:
        """[1, tokens] or [axes, 1, tokens]: the positions of a prompt and of `extra` tokens after it."""
        length = len(prompt.ids)
        if prompt.images is not None and hasattr(self.base.base_model, "rope_deltas"):
            ids = torch.tensor([[*prompt.ids, 0]])  # one more token shows where the text goes on
            inputs = {name: pad(value, (0, 1))[None] for name, value in prompt.images.token_inputs.items()}
            inputs |= prompt.images.geometry | {"attention_mask": torch.ones_like(ids)}
            with shadow(self.base.base_model, rope_deltas=None):  # the model would keep this prompt's offsets
                known = self.base._prepare_position_ids_for_generation(ids, inputs)
            return torch.cat([known[..., :length], known[..., length:] + torch.arange(extra)], -1)
        return torch.arange(length + extra)[None]

    @contextmanager
    def _image_inputs(self, prompts: dict[int, Prompt], ids: Tensor) -> Iterator[dict[str, Any]]:
        """Arguments for sequences `ids` that each have these prompts, by their starts."""
        per_token: dict[str, Tensor] = {}
        geometry = {}
        for start, prompt in prompts.items():
            assert prompt.images is not None
            geometry = prompt.images.geometry  # any will do, since the positions are given
            for name, value in prompt.images.token_inputs.items():
                per_token.setdefault(name, value.new_zeros(ids.shape[1]))[start : start + len(value)] = value
        features = self.vision.features([*prompts.values()] * len(ids), self.sizes.vision_pixels)
        with compat.given_image_features(self.base, features, geometry) as inputs:
            yield inputs | {name: send(value, ids.device).expand(len(ids), -1) for name, value in per_token.items()}

    def states(
        self,
        ids: Tensor,
        prompts: dict[int, Prompt] | None = None,
        handler: attention.Handler | None = None,
        cache: Any = None,
        experts: Tensor | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """[batch, tokens, size] for `self.head`, and a mixture of experts' router loss if it is wanted.

        `prompts` are those whose images it needs, by the place where each starts.
        `experts` are those that the tokens are to be routed to, row after row, where `self.routing` replays them.
        """
        if cache is None:
            inputs.setdefault("attention_mask", torch.ones_like(ids))
        else:
            inputs[self._cache_argument] = cache
        if self.router_loss or "output_router_logits" in self._parameters:
            inputs["output_router_logits"] = self.router_loss and torch.is_grad_enabled()
        with ExitStack() as stack:
            shown = {start: prompt for start, prompt in (prompts or {}).items() if prompt.images is not None}
            if shown:
                inputs |= stack.enter_context(self._image_inputs(shown, ids))
            if handler is not None:
                stack.enter_context(attention.handled_by(handler, self.eager_attention))
                if not shown:
                    stack.enter_context(attention.without_image_blocks(self.base.config))
            if experts is not None and self.routing is not None:
                stack.enter_context(self.routing.given(send(experts, ids.device)))
            hook = self.head.hook
            recorded = None if hook is None else stack.enter_context(hook.recording())
            output = self.base(input_ids=ids, use_cache=cache is not None, return_dict=True, **inputs)
        router_loss = getattr(output, "aux_loss", None) if self.router_loss else None
        return output.logits if recorded is None else recorded[0], router_loss

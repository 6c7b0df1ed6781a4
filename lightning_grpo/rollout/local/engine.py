"""Generation with the model in training itself."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from lightning_grpo.distributed import Ranks
from lightning_grpo.errors import require_choice, require_counts, require_flag
from lightning_grpo.log import log
from lightning_grpo.model.network import Network
from lightning_grpo.ops.shadow import with_forwards
from lightning_grpo.records import Completion, Request
from lightning_grpo.rollout.base import BatchStream, Rollout, RolloutContext, Sampling, Stream
from lightning_grpo.rollout.local import graphs
from lightning_grpo.rollout.local.plan import DecodingPlan, DecodingPlanner, Wishes, network_for_decoding
from lightning_grpo.rollout.local.sampler import Sampler, Sequence
from lightning_grpo.rollout.local.shared import Batch, PagedStream, SharedDecoder
from lightning_grpo.rollout.local.weights import DecodingWeights, Way

SUSPICIOUS_GAP = 1e-3  # nats a token; float32 stays far below it
HONEST_MARGIN = 8  # times what rounding alone does to the model


@dataclass
class _Session:
    """The copies, the cache and the graphs. They serve one rollout, or where memory allows, all that are alike."""

    settings: tuple[Sampling, Way, object]
    model: list[object]  # what a graph has taken for granted of it
    network: Network
    plan: DecodingPlan
    weights: DecodingWeights
    sampler: Sampler
    batch: Batch | None = None
    holds: tuple[int, int | None] | None = None  # the version of the weights, and the seed of their rounding

    def run(self, requests: list[Request]) -> list[list[Completion]]:
        groups = [Sequence.group(request) for request in requests]
        run: Callable[[list[list[Sequence]]], None] = partial(self.plan.decoder.run, self.network, self.sampler)
        with torch.no_grad(), self.network.precision():
            (run if self.batch is None else self.batch.run)([group for group in groups if group])
        return [[sequence.completion() for sequence in group] for group in groups]


def _as_graphs_see(network: Network) -> list[object]:
    addresses = [tensor.data_ptr() for tensor in (*network.base.parameters(), *network.base.buffers())]
    hooks = ((*m._forward_hooks, *m._forward_pre_hooks, "forward" in vars(m)) for m in network.base.modules())
    return [*addresses, *hooks]


class TransformersRollout(Rollout):
    """Samples from the policy's own weights, so nothing can go stale.

    Args:
        max_batch_size: Completions decoded at once. By default the whole rollout.
        decoder: "shared" (a paged cache, in which a group shares its prompt's keys), "cached" (the model's own cache),
            "generate" or "uncached". "auto" takes the first that gives the log-probs of a plain forward pass.
        cache_tokens: The size of the shared decoder's cache. By default what fits. When it is full, completions wait.
        attention: The shared decoder's: "triton" or "plain". "auto" takes the Triton kernel on CUDA.
        compile: Fuse the layers of the shared decoder with torch.compile. None means on CUDA, if the run repays it.
        draft_tokens: Guessed tokens that a completion tries in each pass, which changes none of its tokens.
            None means up to 3 on CUDA, while the batch has room for them.
        fold_adapter: In half precision, let training's rollouts read a copy of the weights that holds the adapter.
            None means on CUDA.
    """

    plan: DecodingPlan
    _planned_for: object = None
    _session: _Session | None = None
    _rounding_seed: int | None = None

    def __init__(
        self,
        max_batch_size: int | None = None,
        decoder: Literal["auto", "shared", "cached", "generate", "uncached"] = "auto",
        cache_tokens: int | None = None,
        attention: Literal["auto", "triton", "plain"] = "auto",
        compile: bool | None = None,
        draft_tokens: int | None = None,
        fold_adapter: bool | None = None,
    ) -> None:
        require_counts(max_batch_size=max_batch_size, cache_tokens=cache_tokens)
        require_counts(0, draft_tokens=draft_tokens)
        require_choice("decoder", decoder, ("auto", "shared", "cached", "generate", "uncached"))
        require_choice("attention", attention, ("auto", "triton", "plain"))
        require_flag("fold_adapter", fold_adapter, optional=True)
        self.max_batch_size = max_batch_size
        self.wanted = decoder
        self.cache_tokens = cache_tokens
        self.attention = attention
        self.compile = compile
        self.draft_tokens = draft_tokens
        self.fold_adapter = fold_adapter

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles the module to spawn ranks, each of which makes a plan of its own."""
        return {name: value for name, value in vars(self).items() if name not in ("plan", "_planned_for", "_session")}

    def pinned_sizes(self) -> dict[str, int]:
        sizes = {"generation_batch": self.max_batch_size, "cache_tokens": self.cache_tokens}
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def checks_gap(self) -> bool:
        return True

    @property
    def _has_own_generate(self) -> bool:
        """A subclass's must see every request."""
        return type(self).generate is not TransformersRollout.generate

    @property
    def can_pause(self) -> bool:
        return isinstance(self.plan.decoder, SharedDecoder) and not self._has_own_generate

    @property
    def differs_from_trainer(self) -> bool:
        """Half precision rounds by the shape of a pass, and a row that outgrows RoPE's threshold keeps its old keys."""
        network = self.context.policy.network
        return super().differs_from_trainer or network.has_half_precision or bool(network.rope.scalings)

    # The plan

    def setup(self, context: RolloutContext) -> None:
        super().setup(context)
        self._session = None
        self._explained_gap = max(SUSPICIOUS_GAP, HONEST_MARGIN * context.policy.plan.honest_gap)
        self._unexplained_gap: float | None = None
        self._make_plan(context.ranks)

    @property
    def _wishes(self) -> Wishes:
        compiles = "decoding" in self.context.policy.compiled if self.compile is None else self.compile
        return Wishes(self.wanted, self.attention, compiles, self.draft_tokens, self.fold_adapter)

    def _make_plan(self, ranks: Ranks) -> None:
        """An earlier one is kept if nothing that it rests on has changed."""
        policy = self.context.policy
        conditions = policy.plan.conditions, policy.layout.name, self._wishes
        if not all(ranks.gather(conditions == self._planned_for)):
            if self._wishes.compile and self.context.ranks.rank == 0:
                log.info("Compiling the layers for decoding. To skip that, set the rollout's compile=False.")
            self._session = None
            self.plan = policy.checking(DecodingPlanner(self.context, self._wishes, ranks).plan)
            self._planned_for = conditions

    def sync(self) -> None:
        """A longer pack may have failed the layout's check. Only under FSDP2 does that happen on all ranks at once."""
        self.rest()
        self._make_plan(self.context.policy.shard_ranks)

    def observe_gap(self, gap: float) -> None:
        """One far above what rounding does to this model has the next rollout checked."""
        if math.isfinite(gap) and gap > self._explained_gap:
            self._unexplained_gap = gap

    def _recheck(self, gap: float, way: Way) -> None:
        before = self.describe()
        with torch.no_grad():
            planner = DecodingPlanner(self.context, self._wishes, Ranks(), dict(self.plan.rejected))
            self.plan = planner.recheck(self.plan, way)
        self._unexplained_gap = None
        if self.describe() == before:
            self._explained_gap = 2 * gap
        else:
            log.warning("Generation failed a check, and is now: %s.", self.describe())

    # A rollout

    def begin(self, rounding_seed: int | None) -> None:
        self._rounding_seed = rounding_seed

    def _way(self, network: Network, sampling: Sampling) -> Way:
        folds = self.plan.folds and self._rounding_seed is not None
        return Way.of(network.sizes.copy_weights, sampling.max_new_tokens, folds)

    def _fresh_session(self, sampling: Sampling) -> _Session:
        """It holds the weights as they are now."""
        network = network_for_decoding(self.context)
        # An engine inside a user's own one has had no chance to pin its sizes.
        network = network.variant(sizes=network.sizes.suggested(**self.pinned_sizes()))
        if self._unexplained_gap is not None:
            self._session = None
            self._recheck(self._unexplained_gap, self._way(network, sampling))
        way = self._way(network, sampling)
        settings = sampling, way, network.sizes
        holds = network.weights_version, self._rounding_seed if way.rounds_at_random else None
        session = self._session
        self._session = None  # after a failure, the next try starts afresh
        if session is not None and (session.settings, session.holds) == (settings, holds):
            return session
        model = _as_graphs_see(network) if network.sizes.keep_graphs else []
        if session is None or not model or (session.settings, session.model) != (settings, model):
            del session  # before its copies are made again
            plan = self.plan if self.context.policy.is_whole else self.plan.while_sharded()
            sampler = Sampler(sampling, self.context, plan.fused_sampler)
            session = _Session(settings, model, network, plan, plan.weights(network), sampler)
        elif session.batch is not None:
            session.batch.restart()
        session.weights.load(way, holds[1] or 0)
        session.holds = holds
        return session

    @contextmanager
    def _decoding(self, sampling: Sampling) -> Iterator[_Session]:
        """Patches the model once, for all the requests of a rollout."""
        session = self._fresh_session(sampling)
        decoder = session.plan.decoder
        with with_forwards(session.weights.forwards), session.network.patched(decoder.attention, training=False):
            if isinstance(decoder, SharedDecoder) and session.batch is None:
                kind = session.settings[1], sampling.filter, sampling.temperature == 0
                with torch.no_grad(), session.network.precision():
                    session.batch = Batch(session.network, session.sampler, decoder, kind)
            yield session
        if session.batch is not None and session.batch.busy:
            session.holds = None
        if not self.context.policy.sharded:  # whose gathered weights are about to be freed
            self._session = session

    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        with self._decoding(sampling) as session:
            return session.run(requests)

    @contextmanager
    def open_stream(self, sampling: Sampling) -> Iterator[Stream]:
        with ExitStack() as stack:
            if self._has_own_generate:
                yield stack.enter_context(super().open_stream(sampling))
                return
            session = stack.enter_context(self._decoding(sampling))
            yield BatchStream(session.run, type(self).__name__) if session.batch is None else PagedStream(session.batch)

    def rest(self) -> bool:
        if self._session is not None and self.context.policy.network.sizes.keep_graphs:
            self._session.holds = None
        else:
            self._session = None
        return False

    def teardown(self) -> None:
        self._session = None

    # In words

    @property
    def _capture(self) -> graphs.Capture | None:
        return self.plan.decoder.capture if isinstance(self.plan.decoder, SharedDecoder) else None

    @property
    def is_slowed(self) -> bool:
        could_capture = self._capture is not None and self.context.policy.network.device.type in graphs.RECORDERS
        is_uncaptured = could_capture and self._capture is not None and self._capture.why_not is not None
        return bool(self.plan.choice.rejected or self.plan.rejected or is_uncaptured)

    def describe(self) -> str:
        return f"{self.plan.choice}{self._describe_capture()}{self.plan}"

    def _describe_capture(self) -> str:
        policy = self.context.policy
        if (capture := self._capture) is None:
            return ""
        if policy.network.device.type not in graphs.RECORDERS:
            return f" (a GPU could not capture it: {capture.why_not})" if capture.why_not else ""
        if capture.why_not is None:
            return ", captured while the weights are gathered" if policy.sharded else ", captured"
        is_partly = capture.failure is None and None in capture.obstacles.values()
        return f" ({'captured only for a few completions' if is_partly else 'not captured'}: {capture.why_not})"

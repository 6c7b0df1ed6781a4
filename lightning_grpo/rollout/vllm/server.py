"""Stock vLLM servers, by URL."""

import json
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from lightning_grpo.data.images import data_url
from lightning_grpo.errors import EngineError, require, require_choice, require_counts
from lightning_grpo.log import log
from lightning_grpo.model import anatomy, origin
from lightning_grpo.records import Completion, Request
from lightning_grpo.rollout.base import RolloutContext, Sampling
from lightning_grpo.rollout.vllm import weights
from lightning_grpo.rollout.vllm.client import Server, Unavailable
from lightning_grpo.rollout.vllm.common import FLOAT32_HEAD, INSTALL, Output, VLLMBase, check_version, listed, lora_room
from lightning_grpo.rollout.vllm.weights import AdapterSync, FolderSync, NCCLSync, WeightSync

_MAX_IN_FLIGHT = 128  # requests from one rank to one server


def _output(choice: dict[str, Any]) -> Output:
    """The two routes that generate have a form each."""
    found = choice["logprobs"]
    if found.get("token_logprobs"):
        own = found["token_logprobs"]
        likeliest = [list(map(float, step.values())) for step in found.get("top_logprobs") or ()]
    else:
        own = [step["logprob"] for step in found["content"]]
        likeliest = [[float(top["logprob"]) for top in step.get("top_logprobs") or ()] for step in found["content"]]
    return Output(choice["token_ids"], list(map(float, own)), likeliest, choice["finish_reason"])


def _is_whole(output: Output) -> bool:
    return 0 < len(output.ids) == len(output.logprobs) and output.finish_reason in ("stop", "length")


def _command(url: str, model: Any, kind: type[WeightSync]) -> str:
    """The one that starts a server that fits."""
    base = anatomy.transformer_of(model)
    address = urlsplit(url)
    switch = "VLLM_SERVER_DEV_MODE=1"
    flags = ["--hf-overrides", json.dumps(FLOAT32_HEAD), "--logprobs-mode", "processed_logprobs"]
    if kind is AdapterSync:
        switch = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        flags += ["--enable-lora", "--max-lora-rank", str(lora_room(model))]
    if kind is NCCLSync:
        flags += ["--weight-transfer-config", '{"backend": "nccl"}']
    if anatomy.tower_of(base):
        flags.append("--enable-scale-out")  # for the one route that takes ids together with images
    where = ["--host", str(address.hostname), "--port", str(address.port or 8000), "--generation-config", "vllm"]
    return f"{switch} vllm serve {shlex.join([base.name_or_path or 'MODEL', *where, *flags])}"


class VLLMServerRollout(VLLMBase):
    """Samples from vLLM servers that belong to this run alone: it replaces their weights.

    Args:
        url: A server's address, or a list of them, among which the prompts are spread.
        sync_dir: A folder that the servers see under the same path. By default the Trainer's default_root_dir.
        weight_transfer: How full weights travel: through the "folder", or by "nccl". An adapter takes the folder.
        served_model: The server's name for the model, if that is not the trainer's.
        timeout: Seconds for one request.
        retries: Further tries when a server is down, after 1, 2, 4, … and at most 30 seconds each.
        api_key: If the server asks for one.
        sampling_kwargs: For the server's completion requests, beyond what `Sampling` sets.
        max_gap: As for `VLLMRollout`.
        start_retries: As `retries`, before the model loads. Raise it when a script starts server and trainer together.
    """

    concurrent = True

    def __init__(
        self,
        url: str | list[str] = "http://127.0.0.1:8000",
        sync_dir: str | Path | None = None,
        weight_transfer: Literal["folder", "nccl"] = "folder",
        served_model: str | None = None,
        timeout: float = 1200.0,
        retries: int = 12,
        api_key: str | None = None,
        sampling_kwargs: dict[str, Any] | None = None,
        max_gap: float | None = None,
        start_retries: int = 2,
    ) -> None:
        super().__init__(sampling_kwargs, max_gap)
        urls = [url] if isinstance(url, str) else list(url)
        valid = all(urlsplit(one).scheme in ("http", "https") and urlsplit(one).hostname for one in urls)
        require(bool(urls) and valid, f"url={url!r} must be one or more addresses like http://127.0.0.1:8000.")
        require(timeout > 0, f"timeout={timeout} must be above 0.")
        require_choice("weight_transfer", weight_transfer, ("folder", "nccl"))
        require_counts(0, retries=retries, start_retries=start_retries)
        self.servers = [Server(one, timeout, api_key) for one in urls]
        self.sync_dir = sync_dir
        self.weight_transfer = weight_transfer
        self.served_model = served_model
        self.retries = retries
        self.start_retries = start_retries
        self._sync: WeightSync | None = None
        self._stop_strings: list[str] = []  # the longest list, which a server limits by a setting of its own

    def check(self, sampling: Sampling, corrected: bool) -> None:
        super().check(sampling, corrected)
        if self.weight_transfer == "nccl" and find_spec("vllm") is None:
            raise EngineError(f"weight_transfer='nccl' needs vLLM beside the trainer too. Run: {INSTALL}")
        self._reshaped = sampling.temperature not in (0, 1) or sampling.filter.is_active
        self._stop_strings = max(self._stop_strings, sampling.stop_strings, key=len)

    def check_model(self, outline: Callable[[], Any]) -> None:
        self._vet_servers(outline())

    def setup(self, context: RolloutContext) -> None:
        super().setup(context)
        model = context.policy.model
        self._refuse_another_model(model, context.model_kwargs)
        kind = self._vet_servers(model)
        for server in self.servers:
            if server.max_length < context.max_length:
                raise EngineError(
                    f"The vLLM server at {server.url} takes {server.max_length} tokens, and the longest prompt needs "
                    f"more. Start it with: {server.command} --max-model-len {context.max_length}"
                )
        self._sync = kind(context, Path(self.sync_dir or context.folder))

    def _refuse_another_model(self, model: Any, options: dict[str, Any]) -> None:
        """A server has the files that the model is named after, and does not tell which revision or overrides."""
        name = anatomy.transformer_of(model).name_or_path
        way_out = "Save the model to a folder, without an adapter, and give that folder to the server and as the model."
        changed = ", ".join(origin.config_overrides(model, options))
        require(not changed, f"The model's {changed} differs from that of {name}, which a server keeps. {way_out}")
        if self.served_model is not None:
            return
        require(
            all(self.context.ranks.gather(weights.files_fit(model, options))),
            f"The model's layers or frozen weights differ from those of {name}, which a server reads. {way_out}",
        )
        revision = options.get("revision") or "main"
        require(
            revision == "main" or not self._adapter_only,
            f"The server may hold another revision of {name}. Start it with --revision {revision}, and confirm that "
            f"with served_model={name!r}.",
        )

    def _vet_servers(self, model: Any) -> type[WeightSync]:
        """Refuses a server that cannot train this model. Returns the way that the weights will take."""
        full = NCCLSync if self.weight_transfer == "nccl" else FolderSync
        kind = AdapterSync if weights.adapter_travels_alone(model) else full
        name = self.served_model or anatomy.transformer_of(model).name_or_path
        for server in self.servers:
            server.command = _command(server.url, model, kind)
            server.retried(partial(self._inspect, server, name, kind.routes), self.start_retries)
        return kind

    def _inspect(self, server: Server, wanted: str, routes: tuple[str, ...]) -> None:
        with server.reading("the start-up check"):
            self._refuse_if_unfit(server, wanted, routes)

    def _refuse_if_unfit(self, server: Server, wanted: str, routes: tuple[str, ...]) -> None:
        def refuse(fault: str) -> EngineError:
            return EngineError(f"The vLLM server at {server.url} {fault}. Start it with: {server.command}")

        check_version(server.get("/version")["version"], f"The vLLM server at {server.url}")
        cards = [card for card in server.get("/v1/models")["data"] if not card.get("parent")]
        place = Path(wanted).resolve()
        same = (c for c in cards if not wanted or place in {Path(c[key]).resolve() for key in ("id", "root")})
        if (card := next(same, None)) is None:
            raise refuse(f"serves {cards[0]['id']}, not {wanted} (if those are the same, set served_model)")
        server.model = card["id"]
        server.max_length = card["max_model_len"]
        api = server.get("/openapi.json")
        if missing := [route for route in routes if route not in api["paths"]]:
            raise refuse(f"lacks the routes {', '.join(missing)}")
        known = api["components"]["schemas"]["CompletionRequest"]["properties"]
        self.check_known("sampling_kwargs", self.sampling_kwargs, known)
        if "/resume" in routes:  # a run that was killed may have left it paused
            server.call("/resume")
        # With one token left to choose, only log-probs from after the sampling settings are zero.
        probe = {"model": server.model, "prompt": [4, 5], "max_tokens": 1, "top_k": 1, "temperature": 2, "logprobs": 0}
        if not (self._reshaped or self._stop_strings):
            return
        reply = server.call("/v1/completions", probe | {"stop": self._stop_strings})
        if self._reshaped and reply["choices"][0]["logprobs"]["token_logprobs"][0] < -1e-6:
            raise refuse("leaves the temperature out of its log-probs, and top_p, top_k and min_p too")

    def sync(self) -> None:
        sync = self._sync
        assert sync is not None
        sync.snapshot()
        if sync.first:
            with ThreadPoolExecutor(1 if isinstance(sync, NCCLSync) else len(self.servers)) as pool:
                work = [partial(sync.deliver, server) for server in self.servers]
                list(pool.map(Server.retried, self.servers, work, [self.retries] * len(work)))
        self.context.ranks.wait()  # for the delivery

    def generate(self, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        count = len(self.servers)
        rank = self.context.ranks.rank
        shares = [requests[(i + rank) % count :: count] for i in range(count)]
        with ThreadPoolExecutor(count) as pool:
            work = [partial(self._generate_on, *pair, sampling) for pair in zip(self.servers, shares, strict=True)]
            results = list(pool.map(Server.retried, self.servers, work, [self.retries] * count))
        groups: list[Any] = [None] * len(requests)
        for i, result in enumerate(results):
            groups[(i + rank) % count :: count] = result
        return groups

    def _generate_on(self, server: Server, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
        """Any failure fails them all: what follows a restart would come from the server's own first weights."""
        sync = self._sync
        assert sync is not None
        if not sync.has_reached(server):
            if self.context.overlapped and isinstance(sync, NCCLSync):
                raise EngineError(
                    f"The server at {server.url} has lost its weights, and the trainer's have moved on. Resume from "
                    "the last checkpoint. With weight_transfer='folder', a run outlives a server's restart."
                )
            log.warning("The server at %s has lost the current weights, so it gets them again.", server.url)
            sync.deliver(server)
        with ThreadPoolExecutor(_MAX_IN_FLIGHT) as pool:
            groups = list(pool.map(partial(self._complete, server, sync.model_on(server), sampling), requests))
        if not sync.has_reached(server):
            raise Unavailable(f"The server at {server.url} changed its weights while it generated.")
        return groups

    def _complete(self, server: Server, model: str, sampling: Sampling, request: Request) -> list[Completion]:
        settings = self.parameters(request, sampling, server.max_length)
        ids = self.prompt_ids(request)
        body: dict[str, Any] = {"model": model, "return_token_ids": True}
        if request.prompt.images is None:
            route = "/v1/completions"
            body = body | settings | {"prompt": ids}
            if listed(sampling.filter):  # the listed ids are a dictionary's keys, and two may have the same text
                body["return_tokens_as_token_ids"] = True
        else:
            images = [{"type": "image_url", "url": data_url(load())} for load in request.prompt.row.images]
            route = "/inference/v1/generate"
            body |= {"token_ids": ids, "content_parts": images, "sampling_params": settings}
        reply = server.call(route, body)
        with server.reading(route):
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            seen = choices[0].get("prompt_token_ids") or reply.get("prompt_token_ids")
            outputs = list(map(_output, choices))
            whole = all(map(_is_whole, outputs))
        if len(choices) != settings["n"] or not whole:
            raise Unavailable(f"The server at {server.url} gave up on {request.prompt.row.where}.")
        self.context.progress(sum(len(output.ids) for output in outputs))
        return self.completions(request, sampling, seen, outputs)

    def longest_sequence(self) -> int:
        return min(server.max_length for server in self.servers)

    def cancel(self) -> None:
        for server in self.servers:
            server.hang_up()

    def teardown(self) -> None:
        has_hung_up = any(server.hung_up.is_set() for server in self.servers)
        for server in self.servers:
            server.hung_up.clear()
        sync = self._sync
        self._sync = None
        if sync is None or not sync.first:
            return
        # vLLM dies if it starts a request whose adapter's files are gone. Other ranks may have hung up, too.
        may_hold_requests = has_hung_up or (self.context.overlapped and self.context.ranks.size > 1)
        if isinstance(sync, AdapterSync) and may_hold_requests:
            for server in self.servers:
                server.wait_until_idle()
        sync.discard()
        for server in self.servers:
            try:
                sync.withdraw(server)
            except EngineError as error:
                log.warning("%s It may still hold this run's adapter.", error)

"""One vLLM server's routes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import requests

from lightning_grpo.errors import EngineError
from lightning_grpo.log import log

T = TypeVar("T")
_LONGEST_PAUSE = 30.0  # seconds


class Unavailable(EngineError):
    """The server is down, busy or restarting, so the same work may succeed later."""


class Server:
    def __init__(self, url: str, timeout: float, api_key: str | None) -> None:
        self.url, self.timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.model, self.max_length = "", 0
        self.command = "vllm serve"  # the one that starts a server that fits, for messages

    def call(self, route: str, body: Any = None, method: str = "POST", timeout: float | None = None) -> Any:
        limit, url = timeout or self.timeout, self.url + route
        try:
            reply = requests.request(method, url, json=body, headers=self.headers, timeout=(min(10, limit), limit))
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
            raise Unavailable(f"The vLLM server at {self.url} does not answer ({type(error).__name__}).") from error
        said = f"The server at {self.url} answered {route} with {reply.status_code}: {reply.text[:400]}"
        if reply.ok:
            with self.reading(route):
                answer = reply.json() if "json" in reply.headers.get("content-type", "") else None
            if not (isinstance(answer, dict) and answer.get("error")):
                return answer
        if reply.ok or reply.status_code >= 500 or reply.status_code == 429:
            raise Unavailable(said)
        advice = "Set api_key." if reply.status_code == 401 else f"A server that fits starts with: {self.command}"
        raise EngineError(f"{said}\n{advice}")

    @contextmanager
    def reading(self, route: str) -> Iterator[None]:
        """Around code that takes a reply apart. A proxy, or a server in trouble, may send anything with status 200."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, requests.JSONDecodeError) as error:
            raise Unavailable(f"The server at {self.url} answered {route} unlike vLLM ({error!r}).") from error

    def get(self, route: str) -> Any:
        return self.call(route, method="GET", timeout=min(30, self.timeout))

    def retried(self, work: Callable[[], T], retries: int) -> T:
        """Waits 1, 2, 4, … seconds between tries."""
        for attempt in range(retries):
            try:
                return work()
            except Unavailable as error:
                log.warning("%s Try %d of %d follows.", error, attempt + 2, retries + 1)
                time.sleep(min(2**attempt, _LONGEST_PAUSE))
        try:
            return work()
        except Unavailable as error:
            raise EngineError(f"{error} Start it with: {self.command}") from error

    # What vLLM's weight-transfer engines call on the trainer's side.

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self.call("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self.call("/start_weight_update")

    def update_weights(self, update_info: Any) -> None:
        self.call("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None, baseline: Any = None) -> None:
        self.call("/finish_weight_update")

    def shutdown_weight_transfer_engine(self) -> None:
        self.call("/shutdown_weight_transfer_engine")

"""A model behind a server that speaks OpenAI's chat completions, as `compare` asks it."""

from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit, urlunsplit

import requests
from requests.adapters import HTTPAdapter, Retry
from transformers import PreTrainedTokenizerBase

from lightning_grpo.data.encoder import PromptEncoder
from lightning_grpo.data.images import data_url
from lightning_grpo.data.messages import ends_with_reply, is_image, parts_of, text_of
from lightning_grpo.errors import EngineError, SettingError, require
from lightning_grpo.records import Completion, Group, Messages, Prompt, Row, stable_hash
from lightning_grpo.redaction import bypass_proxy_on_loopback
from lightning_grpo.reporting.settings import shareable
from lightning_grpo.rollout.base import Sampling

_TIMEOUTS = (10, 1800)  # seconds to connect, and for one reply
_PASSING = (408, 429, *range(500, 600))  # the statuses that another try may mend
_RETRY = Retry(3, connect=0, backoff_factor=1, status_forcelist=_PASSING, allowed_methods=None, raise_on_status=False)
_ATTEMPTS = 3  # at a completion that the server breaks off
# A server's message is tidied text. These make vLLM and llama-server give the tokens too.
_ASK_FOR_TOKENS = {"skip_special_tokens": False, "return_token_ids": True, "logprobs": True, "top_logprobs": 1}
_SEEDS = 2**31  # every server takes these
_SHORTEST_SECRET = 4  # characters


def _origin(url: str) -> tuple[str, str]:
    """What tells one server from another: the scheme, and the host with its port."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SettingError(f"{shareable(url)} is not a URL. Write it as http://host:port/v1.") from None
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


def _messages(row: Row, chat: Messages) -> Messages:
    """A chat in OpenAI's form. Images that have no part of their own open the first message of the user's."""
    if not row.images:
        return [message | {"content": text_of(message)} for message in chat]
    images = [{"type": "image_url", "image_url": {"url": data_url(load())}} for load in row.images]
    has_places = any(is_image(part) for message in chat for part in parts_of(message))
    messages = []
    for message in chat:
        parts = parts_of(message) or [{"type": "text", "text": text_of(message).replace("<image>", "")}]
        parts = [images.pop(0) if is_image(part) else part for part in parts]
        if not has_places and message["role"] == "user":
            parts, images = [*images, *parts], []
        messages.append(message | {"content": parts})
    return messages


def _sampling_fields(sampling: Sampling) -> dict[str, object]:
    """Filters that are off are sent too, since a server would put in its own. The stop strings are applied here."""
    fields: dict[str, object] = {"max_tokens": sampling.max_new_tokens, "temperature": sampling.temperature}
    if sampling.temperature > 0:
        fields |= {"top_p": sampling.top_p or 1.0, "top_k": sampling.top_k or 0, "min_p": sampling.min_p or 0.0}
    if sampling.stop_token_ids:
        fields["stop_token_ids"] = sampling.stop_token_ids
    return fields


def _request(prompt: Prompt, encoder: PromptEncoder) -> tuple[str, dict[str, object]]:
    """The route and the fields that show the model the prompt as it was shown in training."""
    row = encoder.as_shown(prompt.row)
    refusal = "which a server would not show as training does. Compare the model's folder instead."
    require(not row.tools, f"{row.where} has tools, {refusal}")
    require(not ends_with_reply(row.prompt), f"{row.where} ends in a message of the assistant's, {refusal}")
    # With no room kept for a reply and no limit of the user's, a prompt that was cut comes out longer.
    uncut = prompt if row.images else encoder(replace(row, format=replace(row.format, max_prompt_length=None)), 0)
    if not isinstance(row.prompt, str) and uncut and uncut.ids == prompt.ids:
        fields = {"messages": _messages(row, row.prompt), "chat_template_kwargs": dict(row.format.chat_template_kwargs)}
        return "/chat/completions", {name: value for name, value in fields.items() if value}
    require(not row.images, f"{row.where} has images in a prompt that is not a chat, {refusal}")
    for ids in (prompt.ids, prompt.ids[1:]):  # a server puts BOS in front where the tokenizer does
        if encoder.tokenizer.encode(text := encoder.tokenizer.decode(ids)) == prompt.ids:
            return "/completions", {"prompt": text}
    raise SettingError(f"{row.where} has tokens that no text gives, {refusal}")


def _written(reply: dict[str, Any], prompt: Prompt, encoder: PromptEncoder) -> str:
    """What the model wrote: its tokens, or else the server's message with the reasoning put back."""
    choice = reply["choices"][0]
    tokens = (choice.get("logprobs") or {}).get("content") or []
    pieces = [(token["id"], token["token"]) for token in tokens if "id" in token]
    ids = choice.get("token_ids") or [index for index, _ in pieces]
    decode = encoder.decoder(ids[-1:] if choice.get("finish_reason") == "stop" else ())
    if ids and reply.get("prompt_token_ids") == prompt.ids:  # so it has the job's tokenizer
        return decode(ids)
    if pieces:  # llama-server, which leaves a special token's text empty
        added = {(index, text) for tag, index in encoder.tokenizer.get_added_vocab().items() for text in (tag, "")}
        return "".join(decode([index]) if (index, text) in added else text for index, text in pieces)
    message = choice.get("message") or {"content": choice["text"]}
    content = message.get("content") or ""
    if not (reasoning := message.get("reasoning_content") or message.get("reasoning")):
        return content + ""
    is_unfinished = not content and choice.get("finish_reason") == "length"
    return ("" if prompt.prefill else "<think>") + reasoning + ("" if is_unfinished else "</think>" + content)


@dataclass
class Server:
    url: str = field(repr=False)  # it may hold a login, a query, and after `#` the name of one of the server's models
    api_key: str | None = field(repr=False)
    concurrency: int
    _model: str = ""

    @property
    def name(self) -> str:
        return shareable(self.url)

    def _without_secrets(self, text: str) -> str:
        """A server may repeat in its error what it was sent."""
        parts = urlsplit(self.url)
        for secret in [self.api_key, unquote(parts.password or ""), *(value for _, value in parse_qsl(parts.query))]:
            if secret and len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return shareable(text)

    def _send(self, route: str, body: dict[str, object] | None = None) -> requests.Response:
        parts = urlsplit(self.url)
        root = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        url = urlunsplit((parts.scheme, parts.netloc, root + route, parts.query, ""))
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        bypass_proxy_on_loopback(url)
        with requests.Session() as session:
            session.mount(f"{parts.scheme}://", HTTPAdapter(max_retries=_RETRY))
            try:
                return session.request("POST" if body else "GET", url, json=body, headers=headers, timeout=_TIMEOUTS)
            except requests.RequestException as error:  # whose message quotes the whole URL
                failure = f"The server at {self.name} does not answer ({type(error).__name__})."
                raise EngineError(f"{failure} Start it, or correct the URL.") from None

    def _refusal(self, route: str, reply: requests.Response, way_out: str) -> EngineError:
        way_out = "Give its key as --api_key." if reply.status_code in (401, 403) else way_out
        said = self._without_secrets(reply.text)[:400]
        return EngineError(f"The server at {self.name} answered {route} with {reply.status_code}: {said} {way_out}")

    def connect(self) -> None:
        """Checks that the server answers, and finds which of its models is meant."""
        wanted = unquote(urlsplit(self.url).fragment)
        if (reply := self._send("/models")).status_code in (404, 405, 501):  # a server need not list its models
            self._model = wanted or "default"
            return
        try:
            names = [str(model["id"]) for model in reply.json()["data"]]
        except (requests.JSONDecodeError, LookupError, TypeError):
            raise self._refusal("/models", reply, "Give the URL that ends in /v1.") from None
        if wanted not in names and (wanted or len(names) != 1):
            raise EngineError(f"{self.name} has these models: {', '.join(names[:10])}. Put #NAME after its URL.")
        self._model = wanted or names[0]

    def _complete(self, route: str, body: dict[str, object], prompt: Prompt, encoder: PromptEncoder) -> Completion:
        """One completion. It has `error` set if the server keeps failing to give it."""
        for _ in range(_ATTEMPTS):
            if (reply := self._send(route, body | _ASK_FOR_TOKENS)).status_code in (400, 422):
                reply = self._send(route, body)
            if reply.status_code in _PASSING:  # `_send` has tried again already
                break
            try:
                if (ending := reply.json()["choices"][0].get("finish_reason")) not in ("abort", "error"):
                    return completion_of(_written(reply.json(), prompt, encoder), encoder.tokenizer, ending == "length")
            except (requests.JSONDecodeError, LookupError, TypeError, AttributeError):
                way_out = "If it refuses top_k or min_p, set val_sampling's temperature to 0, which sends neither."
                raise self._refusal(route, reply, way_out if reply.status_code == 400 else "") from None
        return Completion([], [], truncated=False, error=str(self._refusal(route, reply, "It gave no completion.")))

    def groups(self, prompts: list[Prompt], sampling: Sampling, seed: int, encoder: PromptEncoder) -> list[Group]:
        """One request for each completion, with a seed that depends only on the row's place."""
        members, calls = range(sampling.num_generations), {}
        for prompt in prompts:
            route, fields = _request(prompt, encoder)
            for index in members:
                body = {"model": self._model, "seed": stable_hash(seed, prompt.row.row_id, index) % _SEEDS}
                calls[prompt, index] = route, body | fields | _sampling_fields(sampling), prompt, encoder
        with ThreadPool(self.concurrency) as pool:  # unlike an executor's, its threads do not hold up the exit
            done = dict(pool.imap_unordered(lambda place: (place, self._complete(*calls[place])), calls))
        return [Group(prompt, [_stopped(done[prompt, i], sampling, encoder) for i in members]) for prompt in prompts]


def servers_among(names: list[str], api_key: dict[str, str] | str | None, concurrency: int) -> dict[str, Server]:
    """The models that are URLs, each with its own server's key."""
    origins = {name: _origin(name) for name in names if name.lower().startswith(("http://", "https://"))}
    if isinstance(api_key, dict):
        keys = {_origin(url): key for url, key in api_key.items()}
    else:
        keys = dict.fromkeys(origins.values(), api_key) if api_key else {}
        way_out = """Say whose it is: --api_key '{"http://host:8000": "KEY"}'"""
        require(len(keys) < 2, f"A key belongs to one server, and there are several. {way_out}")
    return {name: Server(name, keys.get(origin), concurrency) for name, origin in origins.items()}


def completion_of(text: str, tokenizer: PreTrainedTokenizerBase, truncated: bool = False) -> Completion:
    """A completion that no engine of ours has sampled, with the ids that a reward may ask for."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    if not truncated and tokenizer.eos_token_id is not None:
        ids.append(tokenizer.eos_token_id)
    return Completion(ids, [0.0] * len(ids), truncated, text=text)


def _stopped(whole: Completion, sampling: Sampling, encoder: PromptEncoder) -> Completion:
    """Ends the text after its first stop string, with no end token. A server would leave that string out."""
    ends = [whole.text.index(stop) + len(stop) for stop in sampling.stop_strings if stop in whole.text]
    return replace(completion_of(whole.text[: min(ends)], encoder.tokenizer, True), truncated=False) if ends else whole

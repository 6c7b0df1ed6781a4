"""Keeps access tokens, keys and passwords out of what is saved or shown, and away from proxies."""

import os
import re
import socket
from collections.abc import Mapping
from functools import cache
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

_WORDS = r"api[_-]?key|access[_-]?key|private[_-]?key|secret|password|passwd|authorization|credentials?"
_SECRET_NAME = re.compile(rf"(.*[_-])?({_WORDS})([_-].*)?|token|storage_options|(\w+_)?headers", re.IGNORECASE)
_ACCESS_TOKEN = re.compile(r"[\w.~+/=-]{8,}")  # a tokenizer's own, such as <|im_end|>, has other characters
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_IN_TEXT = re.compile(rf"""(\b[\w-]*(?:{_WORDS}|token)['"]?\s*[:=]\s*['"]?)(?:Bearer )?[^\s'",}}]+""", re.IGNORECASE)


def _is_secret(name: str, value: Any) -> bool:
    if not isinstance(value, str | Mapping):
        return False
    if name.lower().endswith(("_token", "-token")):
        return bool(_ACCESS_TOKEN.fullmatch(str(value)))
    return bool(_SECRET_NAME.fullmatch(name))


def without_secrets(settings: Any) -> Any:
    """A copy of nested settings in which each secret is None, so that libraries look for it in the environment."""
    if isinstance(settings, Mapping):
        return {name: None if _is_secret(str(name), item) else without_secrets(item) for name, item in settings.items()}
    if isinstance(settings, list | tuple):
        return [without_secrets(item) for item in settings]
    if isinstance(settings, str):
        return _LOGIN_IN_URL.sub("", settings)
    return settings


def masked(message: str) -> str:
    """A message that may quote settings, with stars for the values of secrets."""
    return _IN_TEXT.sub(r"\1***", _LOGIN_IN_URL.sub("", message))


@cache
def _is_loopback(host: str) -> bool:
    try:
        addresses = [ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except (socket.gaierror, UnicodeError):  # a name that only the proxy knows, or none at all
        return False
    return all(address.is_loopback or address.is_unspecified for address in addresses)


def bypass_proxy_on_loopback(url: str) -> None:
    """Adds the URL's host to `no_proxy` if it is this machine. The clients of a user's agent read that too."""
    host = urlsplit(url).hostname
    proxies = getproxies_environment()
    exempt = proxies.pop("no", "").replace(",", " ").split()
    if proxies and host and not {host, "*"} & set(exempt) and _is_loopback(host):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join([*exempt, host])

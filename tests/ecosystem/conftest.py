"""Each test file here needs its own package, and so its own environment: `make test-ecosystem` builds them."""

import copy
import sys
from dataclasses import replace
from pathlib import Path

import harness
import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))  # verifiers cannot import a dotted id
LOOPBACK = "127.0.0.1"
reached = set()


def keep_to_loopback(event, arguments):
    """Stops a look-up or a connection before it leaves, and remembers it in case the error is swallowed."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in (LOOPBACK, "::1"):
        reached.add(host)
        raise PermissionError(f"{host} is not loopback.")


sys.addaudithook(keep_to_loopback)  # before the packages are imported


@pytest.fixture(autouse=True)
def _only_loopback_was_used():
    yield
    assert not reached


class Run(harness.Recorder):
    def on_train_start(self, trainer, module):
        self.plain = copy.deepcopy(module.model)


@pytest.fixture
def train():
    """Fits an example's job for two steps, with changes to its sampling."""

    def train(module, data, **sampling):
        module.sampling, module.seed = replace(module.sampling, **sampling), 0
        harness.trainer_for(max_steps=2, callbacks=[run := Run()]).fit(module, data)
        return run

    return train


@pytest.fixture(scope="session")
def few_words(tmp_path_factory):
    """A model that knows only w4 to w11, so that it often stops, and is sometimes right by chance."""
    return harness.save_tiny(tmp_path_factory.mktemp("few_words"), vocab_size=12)

from types import SimpleNamespace

import pytest

from lightning_grpo import Sampling
from lightning_grpo.records import Prompt, Request, Row
from lightning_grpo.rollout.vllm.common import VLLMBase


class Engine(VLLMBase):
    context = SimpleNamespace(banned_ids=frozenset(), stop_ids=frozenset())

    def generate(self, requests, sampling):
        return []


@pytest.mark.parametrize(("own", "sent"), [("", "abcd"), ("x", "xabc"), ("vwxyz", "vwxyz")])
def test_vllm_gets_as_many_of_a_requests_stop_strings_as_a_server_takes(own, sent):
    request = Request(Prompt(Row("here", "w10"), [10]), [0], 4, stop=list("abcde"))
    assert Engine(None, None).parameters(request, Sampling(stop=list(own)), 99)["stop"] == list(sent)

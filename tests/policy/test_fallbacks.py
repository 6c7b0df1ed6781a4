import pytest
from harness import Scripted, fit
from tiny_models import tiny_model

from lightning_grpo.errors import FastPathWarning
from lightning_grpo.policy import layouts


def test_a_fault_in_our_own_fast_path_fails_a_test_and_is_named_to_a_user(monkeypatch):
    monkeypatch.setattr(layouts, "PrefixTree", object)  # as a misspelt name would do
    with pytest.raises(FastPathWarning, match=r"A fault in lightning_grpo\.policy\.layouts, line \d+ raised Attr"):
        fit(tiny_model("llama"), rollout=Scripted())
    with pytest.warns(FastPathWarning, match="Please report"):
        assert fit(tiny_model("llama"), rollout=Scripted()).module.policy.layout.name != "shared"


def test_a_model_that_refuses_a_fast_path_is_no_fault_of_ours():
    model = tiny_model("llama")

    def refuse(*_):
        if model.config._attn_implementation.startswith("lightning_grpo"):
            raise TypeError("not with that attention")

    model.model.layers[0].register_forward_pre_hook(refuse)
    chosen = fit(model, rollout=Scripted()).module.policy.chosen["layout"]
    assert "not shared: it raised TypeError: not with that attention" in chosen

import pytest
import torch
from transformers import TopPLogitsWarper

from lightning_grpo.ops.filters import least_kept


@pytest.mark.parametrize("vocabulary", [7, 160, 2000, 50_000])
@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.95])
def test_top_p_keeps_what_transformers_keeps_by_sorting(vocabulary, top_p):
    logits = torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7)[:, None]
    logits[-1, 0] = 200  # a probability of exactly 1
    probs = logits.softmax(1)
    expected = TopPLogitsWarper(top_p)(None, logits.double()).isfinite()
    kept = probs >= least_kept(probs, top_p)
    assert (kept != expected).sum(1).max() <= (vocabulary > 2000)  # rounding may move the edge by a token


def test_tokens_that_tie_at_the_edge_are_all_kept():
    probs = torch.tensor([[0.2, 0.4, 0.2, 0.15, 0.05]])
    assert (probs >= least_kept(probs, 0.5)).tolist() == [[True, True, True, False, False]]

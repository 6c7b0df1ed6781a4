import pytest
import torch

from lightning_grpo.model.head import FusedHead, ModuleHead, Targets
from lightning_grpo.ops.tiles import Transform


@pytest.fixture
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", [ModuleHead, FusedHead])
def test_a_state_that_predicts_many_tokens_gets_the_same_gradient_every_time(kind, several_threads):
    """A prompt's last state predicts the first token of each of its completions."""
    torch.manual_seed(0)
    head = kind(torch.nn.Linear(512, 16), Transform(), 16)
    states = torch.randn(2, 512, requires_grad=True)
    targets = Targets(torch.arange(2048) % 2, torch.randint(16, (2048,)), 1.0, False, (4096, 16))
    first, *others = (
        torch.autograd.grad(head.logprobs(states, targets, None).logprobs.sum(), states) for _ in range(8)
    )
    assert all(torch.equal(first[0], other[0]) for other in others)

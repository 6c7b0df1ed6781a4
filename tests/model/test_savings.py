import weakref

import torch

from lightning_grpo.model.savings import recomputed


def test_a_checkpointed_layer_holds_its_input_only_as_a_saved_tensor():
    """Any other reference would keep on the device what offloading has moved."""
    leaf = torch.ones(4, requires_grad=True)
    states = leaf * 3
    held = weakref.ref(states)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy):
        output = recomputed(lambda x, scale: scale * x.square(), states, 2.0)
    del states
    assert held() is None
    output.sum().backward()
    assert leaf.grad.tolist() == [36.0] * 4

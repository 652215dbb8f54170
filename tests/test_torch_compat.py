"""What fastdp assumes of torch's private names. `make test-oldest-torch` runs this on torch 2.9."""

import pytest
import torch
from torch import nn

from fastdp import torch_compat


def test_what_a_backward_pass_tells_about_itself():
    used, unused = (nn.Parameter(torch.ones(2)) for _ in range(2))
    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in (used, unused)]
    seen = []

    def look(_):
        seen.append((torch_compat.in_backward(), torch_compat.backward_accumulates()))
        assert not torch_compat.in_compiled_autograd()
        if seen[-1][1]:
            seen.append([torch_compat.will_backward_run(node) for node in nodes])
            torch_compat.at_end_of_backward(lambda: seen.append("end"))

    loss = (2 * used).sum()
    loss.register_hook(look)
    nodes[0].register_hook(lambda *_: seen.append(torch_compat.accumulating_parameter() is used))
    torch.autograd.grad(loss, used, retain_graph=True)
    loss.backward()
    assert seen == [(True, False), (True, True), [True, False], True, "end"]
    assert not torch_compat.in_backward()


def test_references_are_counted():
    def storage_users(tensor):
        storage = tensor.untyped_storage()
        return torch_compat.storage_use_count(torch_compat.storage_handle(storage))

    tensor = torch.ones(4)
    assert (torch_compat.tensor_use_count(tensor), storage_users(tensor)) == (1, 2)
    view = tensor[1:]
    assert (torch_compat.tensor_use_count(tensor), storage_users(tensor)) == (2, 3)
    view.zero_()
    assert torch_compat.VERSION_GETTER(tensor) == 1


def test_step_hooks_can_be_seen_and_put_first():
    class Same(torch.optim.SGD):
        pass

    optimizer, seen = Same([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_post_hook(lambda *_: seen.append("later"))
    torch_compat.prepend_step_post_hook(
        optimizer, lambda *_: seen.append(torch_compat.steps_in_progress())
    )
    optimizer.step()
    assert seen == [1, "later"] and torch_compat.has_step_hooks(optimizer)
    assert len({torch_compat.without_step_hooks(c.step) for c in (Same, torch.optim.SGD)}) == 1
    assert all(hasattr(c, torch_compat.LIST_GROUP) for c in (Same, torch.optim.AdamW))
    assert getattr(Same([torch.ones(1)], fused=True), torch_compat.HANDLES_GRAD_SCALER)


def test_a_compiled_caller_can_be_told_from_a_plain_one():
    seen = []

    @torch_compat.frame_not_compiled
    def look():
        seen.append(bool(torch_compat.current_compiler()))

    look()
    torch.compile(look, backend="eager")()
    assert seen == [False, True]
    modules = nn.Identity(), torch.compile(nn.Identity(), backend="eager")
    assert [torch_compat.is_compiled(module) for module in modules] == [False, True]


def test_swapping_contents_keeps_the_object_and_its_hooks():
    weight, seen = nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), []
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda *_: seen.append("hook"))
    other = torch.zeros(2)
    for dtype in (torch.float32, torch.bfloat16):
        torch_compat.swap_tensor_contents(weight, other)
        assert (type(weight), weight.dtype) == (nn.Parameter, dtype)
    weight.sum().backward()
    assert seen == ["hook"]


@pytest.mark.skipif(not torch_compat.make_reads_raise, reason="needs a newer torch")
def test_a_tensor_without_memory_raises_our_message():
    tensor = torch.ones(2)
    torch_compat.make_reads_raise(tensor, "ours")
    with pytest.raises(RuntimeError, match="ours"):
        tensor.sum()


def test_ddp_has_the_methods_that_the_wrapper_overrides():
    overridden = torch_compat.MAKE_REDUCER, "_pre_forward", "_post_forward"
    assert all(hasattr(nn.parallel.DistributedDataParallel, name) for name in overridden)

"""Gradients that users' code hands to autograd, or gets from it."""

import pytest
import torch

from tests.simulator.kit import needs_torch, on_two_vendors

pytestmark = on_two_vendors


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx, backward, x):
        ctx.join = backward
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return None, ctx.join(first, second)


class Upload(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, device):
        return x.to(device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.cpu(), None


split = Split.apply  # bound outside the simulation


@pytest.fixture
def weight(device):
    return torch.ones(2, device=device, requires_grad=True)


def test_the_zeros_for_an_unused_output_are_on_the_card(weight):
    split(lambda first, second: first * 2 + second * 3, weight)[0].sum().backward()
    assert weight.grad.tolist() == [2, 2]


def test_a_function_that_returns_a_cpu_gradient(device, weight):
    with pytest.raises(RuntimeError, match=f"SplitBackward returned an invalid gradient.* {device} but got cpu"):
        Split.apply(lambda first, second: torch.ones(2), weight)[0].sum().backward()


def test_the_graph_behind_a_function_may_be_on_another_device(device):
    seen = []
    doubled = torch.ones(2, requires_grad=True) * 2
    doubled.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0].device.type))
    Upload.apply(doubled, device).sum().backward()
    assert seen == ["cpu"]


def test_a_cpu_gradient_to_start_from(device, weight):
    with pytest.raises(RuntimeError, match=f"invalid gradient at index 0 - expected device {device} but got cpu"):
        (weight * 2).backward(torch.ones(2))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_loss_of_one_element_needs_no_gradient_to_start_from(device, weight, shape):
    [gradient] = torch.autograd.grad(weight.sum().reshape(shape), weight)
    weight.sum().reshape(shape).backward()
    assert gradient.device == weight.grad.device == device
    assert gradient.tolist() == weight.grad.tolist() == [1, 1]


def test_a_cpu_number_to_start_from_is_taken_and_stays_on_the_cpu(weight):
    number = torch.tensor(3.0)
    weight.sum().backward(number)
    assert number.is_cpu
    assert weight.grad.tolist() == [3, 3]


def assigned(here, there):
    total = here.new_zeros(1)
    total[0] = there
    return total.sum() + here


@pytest.mark.parametrize(
    "combine",
    [
        lambda here, there: here + there,
        lambda here, there: there.clone() + here.clone(),
        lambda here, there: torch.add(here, other=there.expand(1).sum()),
        lambda here, there: here.clone().add_(there),
        lambda here, there: here + torch.empty_like(here).copy_(there),
        lambda here, there: there + torch.empty_like(there).copy_(here),
        lambda here, there: here + torch.empty_like(here).fill_(there),
        pytest.param(assigned, marks=needs_torch("2.1", "no mode sees assignment")),
    ],
    ids=["add", "results", "keyword", "in-place", "copied-up", "copied-down", "filled", "assigned"],
)
def test_each_gradient_of_a_sum_across_devices_goes_to_its_own(device, combine):
    here, there = torch.ones((), device=device, requires_grad=True), torch.ones((), requires_grad=True)
    total = combine(here, there)
    start = torch.full_like(total, 3)
    gradients = torch.autograd.grad(total, (here, there), start)
    assert [(each.device, each.item()) for each in gradients] == [(device, 3), (there.device, 3)]
    assert start.device == total.device


def test_second_derivatives_across_devices(device):
    here, there = torch.tensor(2.0, device=device, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    first = torch.autograd.grad(here * there, (here, there), create_graph=True)
    second = torch.autograd.grad(first[0] + first[1], (here, there))
    assert [each.device for each in first + second] == [device, there.device] * 2
    assert [each.item() for each in first + second] == [3, 2, 1, 1]


def test_the_graph_behind_a_cpu_number_is_on_the_cpu(weight):
    seen = []
    number = torch.ones((), requires_grad=True) * 2
    number.grad_fn.register_hook(lambda _, gradients: seen.append(gradients[0].device.type))
    (weight + number).sum().backward()
    assert seen == ["cpu"]


def test_a_hook_that_moves_its_gradient(weight):
    weight.register_hook(lambda gradient: gradient.cpu())
    with pytest.raises(RuntimeError, match="has changed the type of value"):
        weight.sum().backward()


def test_a_batch_of_gradients(device, weight):
    [batch] = torch.autograd.grad(weight * 2, weight, torch.eye(2, device=device), is_grads_batched=True)
    assert batch.device == device

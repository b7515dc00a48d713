"""A caller's buffer for the final states, where autograd makes it awkward."""

import pytest
import torch

import oracle
from memory import Memory
from oracle import assert_close, assert_same, exact


@pytest.fixture
def inputs(device):
    """x, weight and initial states, and the float64 final states and gradient of the weight."""
    memory = Memory(device)
    x, weight, states = (
        memory.randn(shape, torch.float32) for shape in ((2, 8, 2), (8, 4), (2, 8, 3))
    )
    leaf = exact(weight).requires_grad_()
    out, final = oracle.conv(exact(x), leaf, initial_states=exact(states), activation="silu")
    return x, weight.requires_grad_(), states, final, torch.autograd.grad(out.sum(), leaf)[0]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_learned", [False, True])
def test_it_may_be_the_initial_states(kernel, inputs, is_compiled, is_learned):
    x, weight, states, final, dweight = inputs

    def step(states):
        return kernel.causal_conv1d_fn(x, weight, None, None, states, True, states, "silu")

    if is_compiled:
        torch.compiler.reset()
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    out, returned = step(states.requires_grad_(is_learned))
    assert_same(states, final, "final_states_out")
    assert_same(returned, final, "final_states")
    assert_close(torch.autograd.grad(out.sum(), weight)[0], dweight, "dweight")


def test_it_may_serve_one_training_step_after_another(kernel, inputs):
    x, weight, buffer, _, _ = inputs
    x.requires_grad_()
    for _ in range(2):
        _, final = kernel.causal_conv1d_fn(x * x, weight, None, None, None, True, buffer)
        final.sum().backward()
    assert final is buffer
    assert_close(x.grad, 4 * exact(x), "dx")


def test_batched_gradients_reach_it(kernel, inputs):
    x, weight, states, _, _ = inputs

    def conv(x, states):
        return kernel.causal_conv1d_fn(x, weight, None, None, states, True, states.detach() * 0)

    def meaning(x, states):
        return oracle.conv(x, exact(weight), initial_states=states)

    got = torch.autograd.functional.jacobian(conv, (x, states), vectorize=True)
    wanted = torch.autograd.functional.jacobian(meaning, (exact(x), exact(states)))
    for got_row, wanted_row in zip(got, wanted, strict=True):
        for block, want in zip(got_row, wanted_row, strict=True):
            assert_close(block, want, "a block of the Jacobian")

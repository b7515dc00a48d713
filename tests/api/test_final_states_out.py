"""A caller's buffer for the final states, where autograd makes it awkward."""

import functools
from itertools import product

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support import oracle
from support.graphs import compiled_if
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact


def exact_dweight(x, weight, states):
    leaf = exact(weight).requires_grad_()
    out, _ = oracle.conv(exact(x), leaf, initial_states=exact(states), activation="silu")
    return torch.autograd.grad(out.sum(), leaf)


@pytest.fixture
def inputs(device):
    """x, weight and initial states, and the final states that they give."""
    memory, shapes = Memory(device), ((2, 8, 2), (8, 4), (2, 8, 3))
    x, weight, states = (memory.randn(shape, torch.float32) for shape in shapes)
    return x, weight.requires_grad_(), states, torch.cat([states, x], 2)[..., -3:]


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_learned", [False, True])
def test_it_may_be_the_initial_states(kernel, inputs, is_compiled, is_learned):
    x, weight, states, final = inputs
    dweight = exact_dweight(x, weight, states.requires_grad_(is_learned))
    conv = compiled_if(is_compiled, kernel.causal_conv1d_fn)
    out, returned = conv(x, weight, None, None, states, True, states, "silu")
    assert_same(states, final, "final_states_out")
    assert_same(returned, final, "final_states")
    assert_close(torch.autograd.grad(out.sum(), weight)[0], dweight, "dweight")


def test_batched_gradients_reach_it(kernel, inputs):
    x, weight, states, _ = inputs

    def conv(x, states):
        return kernel.causal_conv1d_fn(x, weight, None, None, states, True, states.detach() * 0)

    def meaning(x, states):
        return oracle.conv(x, exact(weight), initial_states=states)

    got = torch.autograd.functional.jacobian(conv, (x, states), vectorize=True)
    wanted = torch.autograd.functional.jacobian(meaning, (exact(x), exact(states)))
    assert_close(got, wanted, "the Jacobian")


# Each makes a (2, 8, 3) buffer in a (2, 2, 8, 3) cache.
PARTS = {
    "slice": lambda cache: cache.view(2, 8, 6)[..., 3:],
    "index": lambda cache: cache[1],
    "unbind": lambda cache: cache.unbind()[1],
    "chunk": lambda cache: cache.flatten(0, 1).chunk(2)[1],
    "no_grad": torch.no_grad()(lambda cache: cache[1]),
}
SEALED = ["unbind", "chunk", "no_grad"]
WHOLES = {
    "whole": lambda cache: cache.new_zeros(2, 8, 3),
    "transposed": lambda cache: cache.new_zeros(2, 3, 8).mT,
}


@pytest.mark.parametrize(
    ("part", "is_compiled"), [*product(PARTS, [False, True]), *product(WHOLES, [False])]
)
def test_it_may_serve_one_training_step_after_another(kernel, inputs, part, is_compiled):
    x, weight, states, want = inputs
    cache = x.new_zeros(2, 2, 8, 3)
    buffer, conv = (PARTS | WHOLES)[part](cache), compiled_if(is_compiled, kernel.causal_conv1d_fn)
    x.requires_grad_()
    for _ in range(2):
        _, final = conv(x * 1, weight, None, None, states, True, buffer)
        final.square().sum().backward()
        assert final is buffer or part in PARTS
    assert not cache.requires_grad
    assert is_compiled or (final.data_ptr(), final.stride()) == (buffer.data_ptr(), buffer.stride())
    assert_same(buffer, want, "final_states_out")
    assert_same(final, want, "final_states")
    assert_close(x.grad, 4 * exact(x), "dx")


@pytest.mark.parametrize(
    ("part", "is_compiled"),
    [*product([*WHOLES, "slice", "index"], [False, True]), *product(SEALED, [False])],
)
def test_gradients_cross_chunks_that_share_a_buffer(kernel, inputs, part, is_compiled):
    x, weight, *_ = inputs
    conv = compiled_if(is_compiled, kernel.causal_conv1d_fn)
    buffer = (PARTS | WHOLES)[part](x.new_zeros(2, 2, 8, 3))
    leaf, loss = exact(x).requires_grad_(), 0
    for chunk in x.requires_grad_().split(1, dim=2):
        out, final = conv(chunk, weight, None, None, buffer, True, buffer)
        assert final is buffer or part in SEALED
        buffer, loss = final, loss + out.sum()
    want = torch.autograd.grad(oracle.conv(leaf, exact(weight))[0].sum(), leaf)[0]
    assert_close(torch.autograd.grad(loss, x)[0], want, "dx")


@pytest.mark.parametrize("is_view", [False, True])
def test_detaching_a_shared_buffer_truncates_the_gradient(kernel, inputs, is_view):
    x, weight, states, final = inputs
    buffer = torch.stack((states, states))[1] if is_view else states
    for _ in range(2):
        out, _ = kernel.causal_conv1d_fn(x, weight, None, None, buffer, True, buffer, "silu")
        (dweight,) = torch.autograd.grad(out.sum(), weight)
        buffer = buffer.detach()
    assert_close(dweight, exact_dweight(x, weight, final), "dweight")


@pytest.mark.parametrize("part", PARTS)
def test_a_cache_with_a_gradient_keeps_a_true_history(kernel, inputs, part):
    x, weight, *_ = inputs
    source = x.new_zeros(2, 2, 8, 3, requires_grad=True)
    cache = source.clone()
    arguments = x, weight, None, None, None, True, PARTS[part](cache)
    if part in SEALED:
        with pytest.raises(RuntimeError, match=r"final_states_out.*unbind"):
            kernel.causal_conv1d_fn(*arguments)
        assert not cache.any()
    else:
        kernel.causal_conv1d_fn(*arguments)
        want = torch.ones_like(source)
        PARTS[part](want).zero_()
        assert torch.equal(torch.autograd.grad(cache.sum(), source)[0], want)


def test_a_view_is_exported_with_a_dynamic_length(kernel, inputs):
    x, weight, states, final = inputs

    class Step(torch.nn.Module):
        def forward(self, x, weight, buffer):
            return kernel.causal_conv1d_fn(x, weight, None, None, buffer, True, buffer)

    buffer, shapes = states.mT.contiguous().mT, ({2: torch.export.Dim("length")}, None, None)
    program = torch.export.export(Step(), (x, weight, buffer), dynamic_shapes=shapes)
    assert_same(program.module()(x, weight, buffer)[1], final, "final_states")


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "selective"])
class TestUnderCheckpoint:
    @pytest.fixture
    def dweight_of(self, kernel, inputs, mode):
        """Runs a step on the initial and final states that a function gives it."""
        x, weight, *_ = inputs
        options = {"use_reentrant": mode == "reentrant"}
        if mode == "selective":
            options["context_fn"] = lambda: create_selective_checkpoint_contexts([])

        def run(buffers, function=kernel.causal_conv1d_fn, before_backward=lambda: None):
            def step(x):
                initial, final = buffers()
                return function(x, weight, None, None, initial, True, final, "silu")[0] * x

            out = checkpoint(step, torch.ones_like(x).requires_grad_(), **options)
            before_backward()
            out.sum().backward()
            return weight.grad

        return run

    @pytest.mark.parametrize("way", ["plain", "views", "written_since", "no_gradient", "fused"])
    def test_overwritten_initial_states_raise(self, kernel, dweight_of, inputs, way):
        states, conv = inputs[2], kernel.causal_conv1d_fn
        options = {
            "views": {"buffers": lambda: (states[:], states[:])},
            "written_since": {"before_backward": lambda: states.detach().zero_()},
            "no_gradient": {"function": torch.no_grad()(conv)},
            "fused": {"function": functools.partial(conv, fuse=kernel.Residual())},
        }
        with pytest.raises(RuntimeError, match=r"final_states_out.*initial_states.*checkpoint"):
            dweight_of(**{"buffers": lambda: (states, states)} | options.get(way, {}))

    @pytest.mark.parametrize("way", ["new", "separate", "cloned"])
    def test_intact_initial_states_give_right_gradients(self, dweight_of, inputs, way):
        x, weight, states, _ = inputs
        buffer = torch.empty_like(states)
        ways = {
            "new": lambda: (states, None),
            "separate": lambda: (states, buffer),
            "cloned": lambda: (states.clone(),) * 2,
        }
        want = exact_dweight(torch.ones_like(x), weight, states)
        assert_close(dweight_of(ways[way]), want, "dweight")

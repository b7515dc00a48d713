"""The operator under PyTorch's compilers, transforms and modes."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from support import oracle
from support.calls import POOL_NAMES
from support.cases import Conv, Prefill, Update, VarlenStates
from support.draft_cases import Draft, LinkedDraft
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact

FUNCTIONS = [f"causal_conv1d_{name}" for name in ("fn", *POOL_NAMES, "varlen_states")]
CONVS = [
    Conv((2, 8, 20), "cf_slice"),
    Conv((2, 8, 20), "cl_slice", initial=True, final="new", ids="padded"),
    Conv((1, 8, 20), "cl", dilation=2, initial=True, final="new", lengths=(9, 0, 7)),
]
CASES = [
    *CONVS,
    Update((3, 8), "cf", spare_columns=2, ring=(0, 4, 7), slots=(2, -1, 0)),
    Prefill((1, 8, 20), lengths=(9, 2, 7), slots=(2, 3, 0), resumed=(1, 0, 1)),
    VarlenStates((20, 8), "cf", lengths=(9, 2, 9)),
    Draft(
        (1, 8, 9),
        lengths=(4, 0, 3),
        spare_columns=3,
        rejected=(1, 0, 3),
        tree="random",
        windows="cf",
        window_rows=(1, 2, 0),
    ),
]
# A compiler replaces each write with a new tensor, and must then write back all and only these.
WRITING_CASES = [
    Update((3, 8), "cf_slice", slots=(2, 0, 1), pad_slot_id=0, out="x"),
    Prefill((1, 8, 20), lengths=(9, 2, 7), pad_slot_id=1, out="cf"),
    Draft((3, 8, 4), slots=(2, -1, 0), windows="sliding_cf", spare_steps=1),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def wrapped(kernel, wrap):
    """The kernel with `wrap` around each of its functions."""
    return SimpleNamespace(**{name: wrap(getattr(kernel, name)) for name in FUNCTIONS})


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("layout", ["cf_slice", "cl_slice"])
@pytest.mark.parametrize(
    "name", ["conv", "conv_backward", "conv_update", "conv_prefill", "conv_varlen_states"]
)
def test_opcheck(kernel, device, name, layout):
    memory = Memory(device)
    x, dout = (memory.randn((1, 8, 12), torch.float32, layout) for _ in range(2))
    weight, bias, states = (memory.randn(s, torch.float32) for s in ((8, 4), (8,), (2, 8, 3)))
    offsets = memory.place([0, 5, 12], torch.int32)
    inputs = x, weight, bias, None, offsets, states
    if name == "conv":
        for tensor in (x, weight, bias, states):
            tensor.requires_grad_()
    arguments = {
        "conv": (*inputs, torch.float32, 1, 1),
        "conv_backward": (*inputs, dout, torch.ones_like(states), True, 1, 1),
        "conv_update": (x, states, weight, bias, offsets[1:2], None, 1, 1),
        "conv_prefill": (x, states, weight, bias, offsets, None, None, 1, 1),
        "conv_varlen_states": (x[0].T, offsets, 3),
    }
    torch.library.opcheck(getattr(kernel._ops.ops, name).default, arguments[name])


@each(
    [
        Draft((1, 8, 6), lengths=(3, 2), spare_columns=2, accepted=(1, 3)),
        LinkedDraft((2, 8, 3), tree="star", windows="cl"),
    ]
)
def test_opcheck_of_a_draft(kernel, device, case):
    arguments = case.arguments(Memory(device)) | {"activation": 1}
    arguments["counts"] = arguments["num_accepted"]
    for name in ("x", "conv_state"):
        arguments[name].nan_to_num_()
    op_arguments = [arguments.get(name) for name in kernel._arguments.Draft._fields[:-1]]
    torch.library.opcheck(kernel._ops.ops.conv_draft.default, op_arguments)


@each([*CASES, *WRITING_CASES, Conv((2, 8, 20), final="aliased")])
def test_compile(kernel, device, case):
    compile_ = functools.partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    case.check(wrapped(kernel, compile_), device)


def test_a_new_size_compiles_nothing(kernel, device):
    compiled = SimpleNamespace(
        causal_conv1d_fn=torch.compile(
            kernel.causal_conv1d_fn, fullgraph=True, dynamic=True, backend="aot_eager"
        )
    )
    Conv((2, 8, 20), initial=True, final="new").check(compiled, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        Conv((5, 8, 37), initial=True, final="new").check(compiled, device)


def test_inductor_trains_and_keeps_an_update_whose_output_is_unused(kernel, device):
    memory = Memory(device)
    x, weight, pool = (
        memory.randn((2, 8, 20), layout="cl"),
        memory.randn((8, 4)),
        memory.randn((2, 8, 3)),
    )
    wanted = [exact(tensor).requires_grad_() for tensor in (x, weight)]

    @torch.compile(fullgraph=True, dynamic=True)
    def step(x, weight, pool):
        kernel.causal_conv1d_update(x.detach(), pool, weight.detach())
        return kernel.causal_conv1d_fn(x, weight, activation="silu")

    out = step(x.requires_grad_(), weight.requires_grad_(), pool)
    want, want_pool = oracle.conv(*wanted, activation="silu")
    assert_close(out, want)
    assert_same(pool, want_pool)
    dout = memory.randn(x.shape, layout="cf")
    gradients = torch.autograd.grad(out, (x, weight), dout)
    for got, want_gradient in zip(gradients, oracle.gradients([want], wanted, [exact(dout)])):
        assert_close(got, want_gradient)


def test_inductor_writes_to_overlapping_windows(kernel, device):
    WRITING_CASES[-1].check(
        wrapped(kernel, functools.partial(torch.compile, fullgraph=True)), device
    )


def test_a_compiled_update_refuses_a_gradient_only_in_the_backward(kernel, device):
    memory = Memory(device)
    x, pool, weight = (memory.randn(shape) for shape in ((2, 8), (2, 8, 3), (8, 4)))
    want, _ = oracle.update(*map(exact, (x, pool, weight)))
    update = torch.compile(kernel.causal_conv1d_update, fullgraph=True, backend="aot_eager")
    out = update(x, pool, weight.requires_grad_())
    assert_close(out, want)
    with pytest.raises(RuntimeError, match="causal_conv1d_fn"):
        out.sum().backward()


@each(CASES)
@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
def test_export(kernel, device, case, strict):
    def exported(function):
        class Module(torch.nn.Module):
            def forward(self, arguments, options):
                return function(*arguments, **options)

        def call(*arguments, **options):
            program = torch.export.export(Module(), (arguments, options), strict=strict)
            assert kernel._ops.add_op_namespace_prefix("").rstrip(":") in str(program)
            if not isinstance(case, Conv):  # which drops gradients, and must not drop a mutation
                program = program.run_decompositions()
            return program.module()(arguments, options)

        return call

    case.check(wrapped(kernel, exported), device)


@each(CONVS)
@pytest.mark.parametrize("saves_the_op", [None, False, True], ids=["whole", "recomputed", "saved"])
def test_checkpointing(kernel, device, case, saves_the_op):
    seen = []

    def policy(context, op, *arguments, **options):
        is_ours = op.name().startswith(kernel._ops.add_op_namespace_prefix(""))
        seen.append(is_ours)
        saved = is_ours and saves_the_op
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    options = {"use_reentrant": False}
    if saves_the_op is not None:
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)
    case.check(wrapped(kernel, lambda f: functools.partial(checkpoint, f, **options)), device)
    assert any(seen) == (saves_the_op is not None)


@each([*CASES[len(CONVS) :], *WRITING_CASES])
def test_inference_mode(kernel, target, case):
    with torch.inference_mode():
        case.check(kernel, target.device)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, "autocast"])
def test_a_mode_leaves_the_results_alone(kernel, target, mode):
    with torch.autocast(target.device, torch.bfloat16) if mode == "autocast" else mode():
        memory = Memory(target.device)
        x, weight, states = (memory.randn(s, torch.float32) for s in ((2, 8, 9), (8, 4), (2, 8, 3)))
        want, want_states = oracle.conv(exact(x), exact(weight), initial_states=exact(states))
        out, _ = kernel.causal_conv1d_fn(x, weight, None, None, states, True, states)
    assert out.dtype == x.dtype
    assert_close(out, want)
    assert_same(states, want_states)


@pytest.mark.filterwarnings("ignore:causal_conv1d uses its slower")
class TestTransforms:
    @pytest.fixture
    def inputs(self, device):
        """Three of each of x, weight, bias and initial_states."""
        memory, shapes = Memory(device), ((2, 8, 12), (8, 4), (8,), (2, 8, 3))
        return [memory.values(3, *shape).to(device) for shape in shapes]

    @pytest.fixture
    def convs(self, kernel):
        def conv(x, weight, bias, states):
            return kernel.causal_conv1d_fn(x, weight, bias, None, states, True, None, "silu")

        return conv, lambda x, weight, bias, states: oracle.conv(
            x, weight, bias, None, states, "silu"
        )

    @pytest.mark.parametrize(
        "in_dims", [(0, None, None, None), (None, 0, None, None), (None, None, 0, 0), (0, 0, 0, 0)]
    )
    def test_vmap(self, convs, inputs, in_dims):
        given = [tensor[0] if axis is None else tensor for tensor, axis in zip(inputs, in_dims)]
        results = torch.vmap(convs[0], in_dims)(*given)
        for index in range(3):
            one = [exact(t[0 if axis is None else index]) for t, axis in zip(inputs, in_dims)]
            for got, want in zip(results, convs[1](*one)):
                assert_close(got[index], want)

    @pytest.mark.parametrize("layout", ["cf", "cl", "cl_slice", "cf_mamba"])
    def test_outputs_keep_their_strides(self, kernel, device, inputs, layout):
        _, weights, _, pools = inputs
        x = Memory(device).randn((2, 8, 12), layout=layout)
        batched = torch.vmap(kernel.causal_conv1d_fn, (None, 0))
        compiled = torch.compile(batched, fullgraph=True, dynamic=True, backend="aot_eager")
        outs = [
            batched(x, weights)[0],
            compiled(x, weights)[0],
            torch.vmap(kernel.causal_conv1d_fn, (0, None))(x[None], weights[0])[0],
            torch.vmap(kernel.causal_conv1d_update, (None, 0, 0))(x, pools, weights)[0],
            torch.func.vjp(kernel.causal_conv1d_fn, x, weights[0])[0],
        ]
        assert {out.stride() for out in outs} == {torch.empty_like(x).stride()}

    def test_grad_for_each_sample(self, convs, inputs):
        def gradient_of(conv):
            def loss(*arguments):
                return sum(result.square().sum() for result in conv(*arguments))

            return torch.func.grad(loss, argnums=(0, 1, 2, 3))

        batched = torch.vmap(gradient_of(convs[0]))(*inputs)
        single = gradient_of(convs[0])(*(tensor[1] for tensor in inputs))
        wanted = gradient_of(convs[1])(*(exact(tensor[1]) for tensor in inputs))
        for in_batch, alone, want in zip(batched, single, wanted):
            assert_close(in_batch[1], want)
            assert_close(alone, want)

    def test_jvp(self, convs, inputs):
        point, direction = (tuple(tensor[index] for tensor in inputs) for index in (0, 1))
        _, wanted = torch.func.jvp(convs[1], tuple(map(exact, point)), tuple(map(exact, direction)))
        for got, want in zip(torch.func.jvp(convs[0], point, direction)[1], wanted):
            assert_close(got, want)

    def test_vmap_of_update(self, kernel, inputs):
        x, weight, bias, pools = inputs
        wanted = [oracle.update(*map(exact, one)) for one in zip(x, pools, weight, bias)]
        outs = torch.vmap(kernel.causal_conv1d_update)(x, pools, weight, bias)
        for out, pool, (want, want_pool) in zip(outs, pools, wanted):
            assert_close(out, want)
            assert_same(pool, want_pool)

    def test_vmap_of_draft(self, kernel, inputs):
        x, weight, bias, pools = inputs
        parents = (torch.arange(12, device=x.device) // 2).expand(2, 12)

        def with_windows(draft):
            return lambda *tensors: draft(*tensors[:-1], parents=parents, windows=tensors[-1])

        tensors = x, pools, weight, bias, x.new_zeros(3, 2, 12, 8, 3)
        exact_tensors = [exact(tensor) for tensor in tensors]
        wanted = [with_windows(oracle.draft)(*one) for one in zip(*exact_tensors)]
        outs = torch.vmap(with_windows(kernel.causal_conv1d_draft))(*tensors)
        for out, pool, (want, want_pool) in zip(outs, pools, wanted):
            assert_close(out, want)
            assert_same(pool, want_pool)
        assert_same(tensors[-1], exact_tensors[-1])

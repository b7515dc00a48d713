"""The operator under PyTorch's compilers, transforms and modes."""

import dataclasses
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
from support.calls import POOL_NAMES, flat_conv, leaves
from support.cases import Conv, Prefill, Update, VarlenStates
from support.draft_cases import Draft, LinkedDraft
from support.fused_cases import Fused, FusedConv, FusedDraft, FusedPrefill, FusedUpdate, replaced
from support.fusions import MODELS, SMALL, UNFUSED
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact
from support.table import like_its_model

pytestmark = pytest.mark.usefixtures("fresh_compiler")

GATED, RESIDUAL, SPLIT = (like_its_model(fusion, width) for fusion, _, width in MODELS)
FUNCTIONS = [f"causal_conv1d_{name}" for name in ("fn", *POOL_NAMES, "varlen_states")]
CONVS = [
    Conv((2, 8, 20), "cf_slice"),
    Conv((2, 8, 20), "cl_slice", initial=True, final="new", ids="padded"),
    Conv((1, 8, 20), "cl", dilation=2, initial=True, final="new", lengths=(9, 0, 7)),
    FusedConv((2, 16, 20), "cl_slice", initial=True, final="new", ids="padded", **GATED),
    FusedConv((2, 16, 20), bias=False, **RESIDUAL),
    FusedConv((1, 384, 20), lengths=(9, 0, 7), dout_layout="cf", **SPLIT),
]
POOL_CASES = [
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
    FusedUpdate((3, 16), "cf", slots=(2, -1, 0), **GATED),
    FusedPrefill((1, 384, 20), lengths=(9, 2, 7), slots=(2, 3, 0), resumed=(1, 0, 1), **SPLIT),
    FusedDraft((2, 16, 3), spare_columns=2, rejected=(2, 0), tree="star", windows="cl", **GATED),
]
# A compiler replaces each write with a new tensor, and must then write back all and only these.
WRITING_CASES = [
    Update((3, 8), "cf_slice", slots=(2, 0, 1), pad_slot_id=0, out="x"),
    Prefill((1, 8, 20), lengths=(9, 2, 7), pad_slot_id=1, out="cf"),
    FusedUpdate((3, 384, 1), pad_slot_id=1, out="cl", **SPLIT),
    Draft((3, 8, 4), slots=(2, -1, 0), windows="sliding_cf", spare_steps=1),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def check_wrapped(kernel, device, case, wrap):
    """Checks a case with `wrap` around its call, but not around those that it is compared with."""

    def call(function, *arguments, fuse=None, **options):
        if fuse is not None:
            function = wrap(functools.partial(function, fuse=fuse))
        elif not isinstance(case, Fused):
            function = wrap(function)
        return function(*arguments, **options)

    functions = {name: functools.partial(call, getattr(kernel, name)) for name in FUNCTIONS}
    case.check(SimpleNamespace(**vars(kernel) | functions), device)


def opcheck(kernel, name, arguments, fusion=UNFUSED):
    """Gives the op its activation and dilation, or takes the fused op and gives it `fusion` too."""
    fuse = fusion.of(kernel)
    op = getattr(kernel._ops.ops, f"conv_fused{name}" if fuse else f"conv{name}").default
    options = int(fusion.activation == "silu"), 1, *(fuse._arguments() if fuse else ())
    torch.library.opcheck(op, (*arguments, *options))


@pytest.mark.parametrize("name", ["", "_backward", "_update", "_prefill"])
@pytest.mark.parametrize(
    ("fusion", "channels", "width", "dtype", "layout"),
    [
        *((UNFUSED, 8, 4, torch.float32, layout) for layout in ("cf_slice", "cl_slice")),
        *((*model, torch.bfloat16, "cl") for model in MODELS),
    ],
    ids=str,
)
def test_opcheck(kernel, device, name, fusion, channels, width, dtype, layout):
    memory = Memory(device)
    tensors = leaves(memory, (1, channels, 12), dtype, layout, width, sequences=2, fusion=fusion)
    x, weight, bias, states = [each.detach() for each in tensors] if name else tensors
    offsets = memory.place([0, 5, 11], torch.int32)
    inputs = x, weight, bias, None, offsets, states
    sizes = getattr(fusion, "sizes", [channels])
    douts = [memory.randn((1, size, 12), dtype, layout) for size in sizes]
    dout = douts[0] if fusion == UNFUSED else douts
    arguments = {
        "": (*inputs, dtype),
        "_backward": (*inputs, dout, torch.ones_like(states), True),
        "_update": (x, states, weight, bias, offsets[1:2], None),
        "_prefill": (x, states, weight, bias, offsets, None, None),
    }
    opcheck(kernel, name, arguments[name], fusion)


@pytest.mark.parametrize("layout", ["cf_slice", "cl_slice"])
def test_opcheck_of_varlen_states(kernel, device, layout):
    memory = Memory(device)
    x, offsets = memory.randn((1, 8, 12), layout=layout), memory.place([0, 5, 12], torch.int32)
    torch.library.opcheck(kernel._ops.ops.conv_varlen_states.default, (x[0].T, offsets, 3))


@each(
    [
        Draft((1, 8, 6), lengths=(3, 2), spare_columns=2, accepted=(1, 3)),
        LinkedDraft((2, 8, 3), tree="star", windows="cl"),
        FusedDraft((2, 384, 3), tree="star", windows="cf", **SPLIT),
    ]
)
def test_opcheck_of_a_draft(kernel, device, case):
    arguments = case.arguments(Memory(device))
    arguments["counts"] = arguments.get("num_accepted")
    for name in ("x", "conv_state"):
        arguments[name].nan_to_num_()
    tensors = [arguments.get(name) for name in kernel._core.calls.Draft._fields[:13]]
    opcheck(kernel, "_draft", tensors, getattr(case, "fusion", UNFUSED))


@each(
    [
        *CONVS,
        *POOL_CASES,
        *WRITING_CASES,
        Conv((2, 8, 20), final="aliased"),
        FusedConv((2, 16, 20), final="aliased", **GATED),
        FusedConv((2, 384, 20), "cf", **SPLIT),
    ]
)
def test_compile(kernel, device, case):
    compile_ = functools.partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    check_wrapped(kernel, device, case, compile_)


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


@each([WRITING_CASES[-1], CONVS[-1]])
def test_inductor_writes_overlapping_windows_and_fused_parts(kernel, device, case):
    check_wrapped(kernel, device, case, functools.partial(torch.compile, fullgraph=True))


def test_a_compiled_update_refuses_a_gradient_only_in_the_backward(kernel, device):
    memory = Memory(device)
    x, pool, weight = (memory.randn(shape) for shape in ((2, 8), (2, 8, 3), (8, 4)))
    want, _ = oracle.update(*map(exact, (x, pool, weight)))
    update = torch.compile(kernel.causal_conv1d_update, fullgraph=True, backend="aot_eager")
    out = update(x, pool, weight.requires_grad_())
    assert_close(out, want)
    with pytest.raises(RuntimeError, match="causal_conv1d_fn"):
        out.sum().backward()


@each([*CONVS, *POOL_CASES, dataclasses.replace(CONVS[3], layout="cf")])
@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
def test_export(kernel, device, case, strict):
    def exported(function):
        class Module(torch.nn.Module):
            def forward(self, arguments, options):
                return function(*arguments, **options)

        def call(*arguments, **options):
            program = torch.export.export(Module(), (arguments, options), strict=strict)
            assert kernel._ops.add_op_namespace_prefix("").rstrip(":") in str(program)
            if isinstance(case, Fused):
                assert ("conv_fused" in str(program)) == (options["x"].stride(1) == 1)
            if not isinstance(case, Conv):  # which drops gradients, and must not drop a mutation
                program = program.run_decompositions()
            return program.module()(arguments, options)

        return call

    check_wrapped(kernel, device, case, exported)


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
    check_wrapped(kernel, device, case, lambda f: functools.partial(checkpoint, f, **options))
    assert any(seen) == (saves_the_op is not None)


@pytest.mark.filterwarnings("ignore:causal_conv1d uses its slower")
@each([*CONVS, *POOL_CASES, FusedConv((2, 384, 9), final="given", unused=1, **SPLIT)])
def test_each_way_to_a_backend(kernel, target, way, case):
    case.check(kernel, target.device)


@each([*POOL_CASES, *WRITING_CASES])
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

    @pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (0, None, None, None)], ids=str)
    @pytest.mark.parametrize("fusion", [UNFUSED, *SMALL], ids=str)
    def test_grad_for_each_sample(self, kernel, device, inputs, fusion, in_dims):
        def gradient_of(conv):
            def loss(*arguments):
                return sum(result.sin().sum() for result in conv(*arguments))

            return torch.func.grad(loss, argnums=(0, 1, 2, 3))

        def written_out(x, weight, bias, states):
            options = {"bias": bias, "initial_states": states, "activation": fusion.activation}
            return replaced(fusion, oracle.conv, x, weight=weight, **options)

        inputs[0] = Memory(device).values(3, 2, fusion.streams * 8, 12).to(device)
        given = [tensor[1] if axis is None else tensor for tensor, axis in zip(inputs, in_dims)]
        gradient = gradient_of(flat_conv(kernel, fusion))
        batched = torch.vmap(gradient, in_dims)(*given)
        single = gradient(*(tensor[1] for tensor in inputs))
        wanted = torch.vmap(gradient_of(written_out), in_dims)(*map(exact, given))
        for in_batch, alone, want in zip(batched, single, wanted, strict=True):
            assert_close(in_batch, want)
            assert_close(alone, want[1])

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

"""The operator under PyTorch's compilers, transforms and modes."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from support import oracle
from support.calls import POOL_NAMES, flat_conv
from support.cases import Conv, Prefill, Update, VarlenStates, beside_the_oracle
from support.draft_cases import Draft, LinkedDraft
from support.fusions import MODELS, replaced
from support.graphs import compiled
from support.memory import Memory, twin
from support.oracle import assert_close, assert_same, exact
from support.table import like_its_model

pytestmark = pytest.mark.usefixtures("fresh_compiler")

GATED, RESIDUAL, SPLIT = (like_its_model(fusion, width) for fusion, _, width in MODELS)
FUNCTIONS = [f"causal_conv1d_{name}" for name in ("fn", *POOL_NAMES, "varlen_states")]
CONVS = [
    Conv((2, 8, 20), "cf_slice"),
    Conv((2, 8, 20), "cl_slice", initial=True, final="new", ids="padded"),
    Conv((1, 8, 20), "cl", dilation=2, initial=True, final="new", lengths=(9, 0, 7)),
    Conv((2, 16, 20), "cl_slice", initial=True, final="new", ids="padded", **GATED),
    Conv((2, 16, 20), bias=False, **RESIDUAL),
    Conv((1, 384, 20), lengths=(9, 0, 7), dout_layout="cf", **SPLIT),
]
TREE = {"tree": "random", "windows": "cf", "window_rows": (1, 2, 0)}
POOL_CASES = [
    Update((3, 8), "cf", spare_columns=2, ring=(0, 4, 7), slots=(2, -1, 0)),
    Prefill((1, 8, 20), lengths=(9, 2, 7), slots=(2, 3, 0), resumed=(1, 0, 1)),
    VarlenStates((20, 8), "cf", lengths=(9, 2, 9)),
    Draft((1, 8, 9), lengths=(4, 0, 3), spare_columns=3, rejected=(1, 0, 3), **TREE),
    Update((3, 16), "cf", slots=(2, -1, 0), **GATED),
    Prefill((1, 384, 20), lengths=(9, 2, 7), slots=(2, 3, 0), resumed=(1, 0, 1), **SPLIT),
    Draft((2, 16, 3), spare_columns=2, rejected=(2, 0), tree="star", windows="cl", **GATED),
]
# A compiler replaces each write with a new tensor, and must then write back all and only these.
WRITING_CASES = [
    Update((3, 8), "cf_slice", slots=(2, 0, 1), pad_slot_id=0, out="x"),
    Prefill((1, 8, 20), lengths=(9, 2, 7), pad_slot_id=1, out="cf"),
    Update((3, 384, 1), pad_slot_id=1, out="cl", **SPLIT),
    Draft((3, 8, 4), slots=(2, -1, 0), windows="sliding_cf", spare_steps=1),
]


def each(*cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def check_wrapped(kernel, device, case, wrap):
    """Checks a case with `wrap` around its call, but not around those that it is compared with."""

    def call(function, *arguments, fuse=None, **options):
        if fuse is not None:
            function = wrap(functools.partial(function, fuse=fuse))
        elif not case.is_fused:
            function = wrap(function)
        return function(*arguments, **options)

    functions = {name: functools.partial(call, getattr(kernel, name)) for name in FUNCTIONS}
    case.check(SimpleNamespace(**vars(kernel) | functions), device)


class FirstCalls(TorchDispatchMode):
    """Keeps a copy of the arguments of each of the package's ops, with no NaN in it."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def copy(tensor):
            copied = twin(tensor.detach(), torch.nan_to_num)
            return copied.requires_grad_(tensor.requires_grad and "backward" not in op.name())

        if "causal_conv1d" in op.namespace:
            self.calls.setdefault(op, tree_map_only(torch.Tensor, copy, args))
        return op(*args, **kwargs or {})


@each(
    *(dataclasses.replace(case, dtype=torch.float32) for case in CONVS[:3]),
    *CONVS[3:],
    *POOL_CASES,
    *WRITING_CASES,
    Prefill((1, 16, 12), lengths=(5, 6), **RESIDUAL),
    Draft((1, 8, 6), lengths=(3, 2), spare_columns=2, accepted=(1, 3)),
    LinkedDraft((2, 8, 3), tree="star", windows="cl"),
)
def test_opcheck(kernel, device, case):
    with FirstCalls() as mode:
        case.check(kernel, device)
    calls = [call for call in mode.calls.items() if ("fused" in call[0].name()) == case.is_fused]
    assert len(calls) == (2 if isinstance(case, Conv) else 1)
    for op, arguments in calls:
        torch.library.opcheck(op, arguments)


@each(
    *CONVS,
    *POOL_CASES,
    *WRITING_CASES,
    Conv((2, 8, 20), final="aliased"),
    Conv((2, 16, 20), final="aliased", **GATED),
    Conv((2, 384, 20), "cf", **SPLIT),
)
def test_compile(kernel, device, case):
    check_wrapped(kernel, device, case, functools.partial(compiled, dynamic=True))


def test_a_new_size_compiles_nothing(kernel, device):
    package = SimpleNamespace(causal_conv1d_fn=compiled(kernel.causal_conv1d_fn, dynamic=True))
    Conv((2, 8, 20), initial=True, final="new").check(package, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        Conv((5, 8, 37), initial=True, final="new").check(package, device)


def test_inductor_trains_and_keeps_an_update_whose_output_is_unused(kernel, device):
    memory = Memory(device)
    x, weight = memory.randn((2, 8, 20), layout="cl"), memory.randn((8, 4))
    pool, dout = memory.randn((2, 8, 3)), memory.randn(x.shape, layout="cf")

    @torch.compile(fullgraph=True, dynamic=True)
    def step(x, weight, **options):
        kernel.causal_conv1d_update(x.detach(), pool, weight.detach())
        return kernel.causal_conv1d_fn(x, weight, **options)

    assert_close(*beside_the_oracle(step, {"x": x, "weight": weight, "activation": "silu"}, [dout]))
    assert_same(pool, x[..., -3:])


@each(WRITING_CASES[-1], CONVS[-1])
def test_inductor_writes_overlapping_windows_and_fused_parts(kernel, device, case):
    check_wrapped(kernel, device, case, functools.partial(torch.compile, fullgraph=True))


def test_a_compiled_update_refuses_a_gradient_only_in_the_backward(kernel, device):
    memory = Memory(device)
    x, pool, weight = (memory.randn(shape) for shape in ((2, 8), (2, 8, 3), (8, 4)))
    want, _ = oracle.update(*map(exact, (x, pool, weight)))
    out = compiled(kernel.causal_conv1d_update)(x, pool, weight.requires_grad_())
    assert_close(out, want)
    with pytest.raises(RuntimeError, match="causal_conv1d_fn"):
        out.sum().backward()


@each(*CONVS, *POOL_CASES, dataclasses.replace(CONVS[3], layout="cf"))
@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
def test_export(kernel, device, case, strict):
    def exported(function):
        class Module(torch.nn.Module):
            def forward(self, arguments, options):
                return function(*arguments, **options)

        def call(*arguments, **options):
            program = torch.export.export(Module(), (arguments, options), strict=strict)
            assert kernel._ops.add_op_namespace_prefix("").rstrip(":") in str(program)
            if case.is_fused:
                assert ("conv_fused" in str(program)) == (options["x"].stride(1) == 1)
            if not isinstance(case, Conv):  # which drops gradients, and must not drop a mutation
                program = program.run_decompositions()
            return program.module()(arguments, options)

        return call

    check_wrapped(kernel, device, case, exported)


@each(*CONVS)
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
    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, **options)
    check_wrapped(kernel, device, case, lambda function: functools.partial(checkpoint, function))
    assert any(seen) == (saves_the_op is not None)


@pytest.mark.filterwarnings("ignore:causal_conv1d uses its slower")
@each(*CONVS, *POOL_CASES, Conv((2, 384, 9), final="given", unused=1, **SPLIT))
def test_each_way_to_a_backend(kernel, target, way, case):
    case.check(kernel, target.device)


@each(*POOL_CASES, *WRITING_CASES)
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


def written_out(fusion):
    """The oracle's `flat_conv`."""

    def conv(x, weight, bias, states):
        options = {"bias": bias, "initial_states": states, "activation": fusion.activation}
        return replaced(fusion, oracle.conv, x, weight=weight, **options)

    return conv


IN_DIMS = [(0, None, None, None), (None, 0, None, None), (None, None, 0, 0), (0, 0, 0, 0)]


@pytest.mark.filterwarnings("ignore:causal_conv1d uses its slower")
class TestTransforms:
    @pytest.fixture
    def inputs(self, device):
        """Three of each of x, weight, bias and initial_states."""
        memory, shapes = Memory(device), ((2, 8, 12), (8, 4), (8,), (2, 8, 3))
        return [memory.values(3, *shape).to(device) for shape in shapes]

    @pytest.mark.parametrize("layout", ["cf", "cl", "cl_slice", "cf_mamba"])
    def test_outputs_keep_their_strides(self, kernel, device, inputs, layout):
        _, weights, _, pools = inputs
        x = Memory(device).randn((2, 8, 12), layout=layout)
        batched = torch.vmap(kernel.causal_conv1d_fn, (None, 0))
        outs = [
            batched(x, weights)[0],
            compiled(batched, dynamic=True)(x, weights)[0],
            torch.vmap(kernel.causal_conv1d_fn, (0, None))(x[None], weights[0])[0],
            torch.vmap(kernel.causal_conv1d_update, (None, 0, 0))(x, pools, weights)[0],
            torch.func.vjp(kernel.causal_conv1d_fn, x, weights[0])[0],
        ]
        assert {out.stride() for out in outs} == {torch.empty_like(x).stride()}

    @pytest.mark.parametrize("in_dims", IN_DIMS, ids=str)
    def test_grad_for_each_sample(self, kernel, device, inputs, fusion, in_dims):
        def gradient_of(conv):
            def loss(*arguments):
                return sum(result.sin().sum() for result in conv(*arguments))

            return torch.func.grad(loss, argnums=(0, 1, 2, 3))

        inputs[0] = Memory(device).values(3, 2, fusion.streams * 8, 12).to(device)
        given = [tensor[1] if axis is None else tensor for tensor, axis in zip(inputs, in_dims)]
        gradient = gradient_of(flat_conv(kernel, fusion))
        wanted = torch.vmap(gradient_of(written_out(fusion)), in_dims)(*map(exact, given))
        assert_close(torch.vmap(gradient, in_dims)(*given), wanted)
        assert_close(gradient(*(tensor[1] for tensor in inputs)), [want[1] for want in wanted])

    @pytest.mark.parametrize("name", ["update", "draft"])
    def test_vmap_on_a_pool(self, kernel, inputs, name):
        x, weight, bias, pools = inputs
        parents = (torch.arange(12, device=x.device) // 2).expand(2, 12)

        def call(function, *tensors):
            tree = {"parents": parents, "windows": tensors[4]} if name == "draft" else {}
            return function(*tensors[:4], **tree)

        tensors = x, pools, weight, bias, x.new_zeros(3, 2, 12, 8, 3)
        exact_tensors = [exact(tensor) for tensor in tensors]
        wanted = [call(getattr(oracle, name), *one) for one in zip(*exact_tensors)]
        batched = torch.vmap(functools.partial(call, getattr(kernel, f"causal_conv1d_{name}")))
        for out, pool, (want, want_pool) in zip(batched(*tensors), pools, wanted):
            assert_close(out, want)
            assert_same(pool, want_pool)
        assert_same(tensors[4], exact_tensors[4], "windows")

"""`fuse` under PyTorch's compilers and autograd, with bad input, and in a stream of tokens."""

import dataclasses
import functools
import pickle
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.decorators import mark_unbacked
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from support import fusions, oracle
from support.calls import CHANNELS, ERRORS, POOL_NAMES, valid_call
from support.fused_cases import (
    FusedConv,
    FusedDraft,
    FusedPrefill,
    FusedUpdate,
    on_fused_kernels,
    replaced,
)
from support.graphs import capture
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact
from support.table import like_its_model

GATED, RESIDUAL, SPLIT = (like_its_model(fusion, width) for fusion, _, width in fusions.MODELS)
SMALL_SPLIT = fusions.Split((4, 3, 1), (2, None, 1), eps=0.1)
SMALL = [fusions.Gated(), fusions.Residual(), SMALL_SPLIT]  # for `CHANNELS` channels
CONVS = [
    FusedConv((2, 16, 20), "cl_slice", initial=True, final="new", ids="padded", **GATED),
    FusedConv((2, 16, 20), bias=False, **RESIDUAL),
    FusedConv((1, 384, 20), lengths=(9, 0, 7), dout_layout="cf", **SPLIT),
]
POOL_CASES = [
    FusedUpdate((3, 16), "cf", slots=(2, -1, 0), **GATED),
    FusedPrefill((1, 384, 20), lengths=(9, 2, 7), slots=(2, 3, 0), resumed=(1, 0, 1), **SPLIT),
    FusedDraft((2, 16, 3), spare_columns=2, rejected=(2, 0), tree="star", windows="cl", **GATED),
]

each_model = pytest.mark.parametrize(("fusion", "channels", "width"), fusions.MODELS, ids=str)
each_fusion = pytest.mark.parametrize("fusion", SMALL, ids=str)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


@pytest.fixture(autouse=True)
def cpu_tensors_take_the_fused_ops(kernel, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(kernel._torch.fused, "OP_DEVICE_TYPES", ("cuda", "cpu"))


def wrapped(kernel, wrap):
    """The kernel with `wrap` around each fused call."""

    def choose(function, *arguments, fuse=None, **options):
        chosen = function if fuse is None else wrap(functools.partial(function, fuse=fuse))
        return chosen(*arguments, **options)

    names = [f"causal_conv1d_{name}" for name in ("fn", *POOL_NAMES)]
    functions = {name: functools.partial(choose, getattr(kernel, name)) for name in names}
    return SimpleNamespace(**vars(kernel) | functions)


def leaves(memory, fusion, channels=CHANNELS, width=4, dtype=torch.bfloat16, length=6):
    """x, weight, bias and initial_states."""
    x = (1, fusion.streams * channels, length)
    shapes = x, (channels, width), (channels,), (1, channels, width - 1)
    return [memory.randn(shape, dtype, "cl").requires_grad_() for shape in shapes]


def flat_conv(kernel, fusion):
    """Takes `leaves`, and returns the outputs followed by the final states."""
    fuse = fusion.of(kernel)

    def conv(x, weight, bias, states):
        out, final = kernel.causal_conv1d_fn(
            x, weight, bias, None, states, True, None, fusion.activation, fuse=fuse
        )
        return *fusion.outputs(out), final

    return conv


class TestValues:
    def test_they_are_frozen_and_hashable(self, kernel):
        split = kernel.Split([4, torch.tensor(2)], l2norm=[2, None], eps=1)
        assert (split.sizes, split.l2norm, split.eps) == ((4, 2), (2, None), 1.0)
        values = [kernel.Gated(), kernel.Residual(), kernel.Split((4, 2)), split]
        assert len({*values, *pickle.loads(pickle.dumps(values))}) == len(values)
        for value in values:
            with pytest.raises(dataclasses.FrozenInstanceError):
                value.eps = 2.0

    @pytest.mark.parametrize(
        ("arguments", "error", "message"),
        [
            ([8], TypeError, "sizes must be a tuple or a list, got int"),
            ([(4, 2.0)], TypeError, "sizes must be an integer, got float"),
            ([()], ValueError, r"sizes must be .* got \(\)"),
            ([(8, 0)], ValueError, r"sizes must be .*positive.* got \(8, 0\)"),
            ([(4, 4), 2], TypeError, "l2norm must be a tuple or a list, got int"),
            ([(4, 4), (2, "2")], TypeError, "l2norm must be an integer, got str"),
            ([(4, 4), (True, False)], TypeError, "l2norm .* head size.* got bool"),
            ([(4, 4), (2,)], ValueError, r"l2norm .*\(4, 4\), got \(2,\)"),
            ([(4, 4), (3, None)], ValueError, r"l2norm .*divides.* got \(3, None\)"),
            ([(4, 4), (0, None)], ValueError, r"l2norm .* got \(0, None\)"),
            ([(4,), (2,), "1e-6"], TypeError, "eps must be a number, got str"),
            ([(4,), (2,), -1.0], ValueError, "eps .* got -1"),
            ([(4,), (2,), float("nan")], ValueError, "eps .* got nan"),
        ],
    )
    def test_a_wrong_split(self, kernel, arguments, error, message):
        with pytest.raises(error, match=message):
            kernel.Split(*arguments)


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("way", ["inference", "training", "op"])
@pytest.mark.parametrize("name", ["fn", "ragged", *POOL_NAMES])
class TestBadInput:
    @pytest.fixture
    def refuses(self, kernel, target, name, way):
        def check(fusion, argument, spoil, message):
            memory = Memory(target.device)
            function, arguments = valid_call(kernel, memory, name, fusion=fusion)
            arguments[argument] = spoil(arguments[argument])
            arguments["bias"].requires_grad_(way == "training")
            mode = FlopCounterMode(display=False) if way == "op" else torch.enable_grad()
            with pytest.raises(ERRORS, match=message), mode:
                function(**arguments)
            memory.assert_unchanged()

        return check

    def test_a_fuse_that_does_not_suit_the_call(self, kernel, refuses):
        for wrong, message in (
            ("gated", "^fuse must be .* got str"),
            (kernel.Gated, "^fuse must be .* got the class Gated"),
            (kernel.Gated(), r"^x must have 3 channels .*fuse=Gated\(\), so 24, .*, 8, 12\)"),
            (kernel.Split((4, 3)), r"sizes of fuse .* 8 channels of x, got \(4, 3\)"),
            (kernel.Split((4, 2**70)), "sizes of fuse .* 8 channels of x"),
        ):
            refuses(fusions.Residual(), "fuse", lambda _, wrong=wrong: wrong, message)

    @each_fusion
    def test_another_wrong_argument(self, refuses, name, fusion):
        states = "conv_state" if name in POOL_NAMES else "final_states_out"
        for argument, spoil in (
            ("x", torch.Tensor.tolist),
            ("x", torch.Tensor.int),
            ("x", torch.Tensor.flatten),
            ("x", freed),
            ("weight", lambda weight: weight[:, None]),
            ("weight", lambda weight: None),
            ("bias", lambda bias: bias.repeat(3)),
            (states, lambda states: states.repeat(1, 3, 1)),
        ):
            refuses(fusion, argument, spoil, f"^{argument} must")


class TestCompilers:
    @pytest.mark.parametrize("name", ["", "_backward", "_update", "_prefill"])
    @each_model
    def test_opcheck(self, kernel, device, fusion, channels, width, name):
        memory = Memory(device)
        tensors = leaves(memory, fusion, channels, width, length=12)
        x, weight, bias, states = [each.detach() for each in tensors] if name else tensors
        offsets = memory.place([0, 9], torch.int32)
        inputs = x, weight, bias, None, offsets, states
        douts = [memory.randn((1, size, 12)) for size in getattr(fusion, "sizes", [channels])]
        arguments = {
            "": (*inputs, x.dtype),
            "_backward": (*inputs, douts, torch.ones_like(states), True),
            "_update": (x[..., :2], states, weight, bias, None, None),
            "_prefill": (x, states, weight, bias, offsets, None, None),
        }
        op = getattr(kernel._ops.ops, f"conv_fused{name}").default
        activation = int(fusion.activation == "silu")
        torch.library.opcheck(op, (*arguments[name], activation, 1, *fusion.of(kernel)._options()))

    def test_opcheck_of_a_draft(self, kernel, device):
        case = FusedDraft((2, 384, 3), tree="star", windows="cf", **SPLIT)
        arguments = case.arguments(Memory(device)) | {"activation": 1}
        op_arguments = [arguments.get(name) for name in kernel._arguments.Draft._fields[:-1]]
        op = kernel._ops.ops.conv_fused_draft.default
        torch.library.opcheck(op, (*op_arguments, *case.fusion.of(kernel)._options()))

    @each(
        [
            *CONVS,
            *POOL_CASES,
            FusedUpdate((3, 384, 1), pad_slot_id=1, out="cl", **SPLIT),
            FusedConv((2, 16, 20), final="aliased", **GATED),
            FusedConv((2, 384, 20), "cf", **SPLIT),
        ]
    )
    def test_compile(self, kernel, device, case):
        options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
        case.check(wrapped(kernel, functools.partial(torch.compile, **options)), device)

    def test_inductor(self, kernel, device):
        CONVS[2].check(wrapped(kernel, functools.partial(torch.compile, fullgraph=True)), device)

    def test_a_fuse_that_is_made_in_the_graph_and_an_unbacked_length(self, kernel, device):
        def conv(x, weight):
            return kernel.causal_conv1d_fn(x, weight, fuse=kernel.Split([4, 4], [2, None]))

        x, weight, *_ = leaves(Memory(device), SMALL_SPLIT)
        mark_unbacked(x, 2)
        results = [
            (*outs, *torch.autograd.grad(outs, (x, weight), outs))
            for outs in (
                torch.compile(conv, fullgraph=True, backend="aot_eager")(x, weight),
                conv(x, weight),
            )
        ]
        for got, want in zip(*results, strict=True):
            oracle.assert_as_close(got, want, want)

    @each([CONVS[0], CONVS[2], *POOL_CASES, dataclasses.replace(CONVS[0], layout="cf")])
    def test_export(self, kernel, device, case):
        def exported(function):
            class Module(torch.nn.Module):
                def forward(self, options):
                    return function(**options)

            def call(**options):
                program = torch.export.export(Module(), (options,))
                assert ("conv_fused" in str(program)) == (options["x"].stride(1) == 1)
                if not isinstance(case, FusedConv):  # It drops gradients, and must keep a mutation.
                    program = program.run_decompositions()
                return program.module()(options)

            return call

        case.check(wrapped(kernel, exported), device)

    @pytest.mark.parametrize("name", ["fn", *POOL_NAMES])
    @each_fusion
    def test_flops_are_those_of_the_convolution(self, kernel, device, fusion, name):
        def flops(function, arguments):
            arguments["x"].requires_grad_(name == "fn")
            with FlopCounterMode(display=False) as counter:
                results = torch.utils._pytree.tree_leaves(function(**arguments))
                if name == "fn":
                    results[0].sum().backward()
            return counter.get_total_flops()

        want = flops(*valid_call(kernel, Memory(device), name))
        assert flops(*valid_call(kernel, Memory(device), name, fusion=fusion)) == want > 0


@pytest.fixture(params=["eager", "op", "served"])
def way(request, kernel, device, monkeypatch):
    """Runs a test eagerly, through the ops, or as if a fused forward served every call."""
    if request.param == "op":
        with FlopCounterMode(display=False):
            yield "op"
        return
    if request.param == "served":
        backends, fused = kernel._backends.BACKENDS, kernel._backends.fused
        key = torch.empty(0, device=device).device
        backend = backends[key]

        def serve(*arguments):
            fuse, conv, final_states = kernel._fusions.split_fused("forward", arguments)
            with torch.no_grad():
                return fused.forward(backend, conv, fuse, final_states)

        monkeypatch.setitem(backends, key, dataclasses.replace(backend, fused_forward=serve))
    yield request.param


@pytest.mark.filterwarnings("ignore:causal_conv1d uses its slower")
class TestGradients:
    @each([*CONVS, FusedConv((2, 384, 9), final="given", unused=1, **SPLIT), *POOL_CASES])
    def test_a_case(self, kernel, device, way, case):
        case.check(kernel, device)

    @pytest.mark.parametrize("way", ["eager", "served"], indirect=True)
    @each_fusion
    def test_gradcheck_and_gradgradcheck(self, kernel, device, way, fusion):
        inputs = leaves(Memory(device), fusion, dtype=torch.float64)
        conv, options = flat_conv(kernel, fusion), {"fast_mode": True, "check_batched_grad": True}
        assert torch.autograd.gradcheck(conv, inputs, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(conv, inputs, **options)

    @pytest.mark.parametrize("way", ["op", "served"], indirect=True)
    @each_model
    def test_a_fused_call_saves_only_its_inputs(self, kernel, device, way, fusion, channels, width):
        inputs, saved = leaves(Memory(device), fusion, channels, width), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            flat_conv(kernel, fusion)(*inputs)
        assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in inputs]

    @each_model
    def test_results_may_be_changed_in_place(self, kernel, device, way, fusion, channels, width):
        inputs = leaves(Memory(device), fusion, channels, width)

        def gradients(double):
            results = [double(result) for result in flat_conv(kernel, fusion)(*inputs)]
            return torch.autograd.grad(results, inputs, [each.detach() for each in results])

        for got, want in zip(gradients(lambda out: out.mul_(2)), gradients(lambda out: out * 2)):
            assert_same(got, want)

    @each_fusion
    def test_a_nan_in_an_unused_output_reaches_no_gradient(self, kernel, device, way, fusion):
        x, weight, bias, states = leaves(Memory(device), fusion)
        x.detach()[..., 0] = torch.nan
        final = flat_conv(kernel, fusion)(x, weight, bias, states)[-1]
        dx, dweight = torch.autograd.grad(final.sum(), (x, weight))
        assert dx[..., 1:].isfinite().all()
        assert dx[..., -1].any()
        assert not dweight.any()

    @pytest.mark.parametrize("source", ["x", "weight"])
    @pytest.mark.parametrize("name", POOL_NAMES)
    @each_fusion
    def test_a_call_on_a_pool_has_none(self, kernel, device, way, fusion, name, source):
        function, arguments = valid_call(kernel, Memory(device), name, fusion=fusion)
        pool, version = arguments["conv_state"], arguments["conv_state"]._version
        arguments[source].requires_grad_()
        outs = fusion.outputs(function(**arguments))
        assert pool._version > version
        assert not pool.requires_grad
        with pytest.raises(RuntimeError, match="causal_conv1d_fn"):
            outs[-1].sum().backward()

    @each(CONVS)
    @pytest.mark.parametrize("policy", [None, "MUST_SAVE", "PREFER_RECOMPUTE"])
    def test_checkpointing(self, kernel, device, case, policy):
        options = {"use_reentrant": False}
        if policy:
            options["context_fn"] = lambda: create_selective_checkpoint_contexts(
                lambda *_, **__: CheckpointPolicy[policy]
            )
        case.check(wrapped(kernel, lambda f: functools.partial(checkpoint, f, **options)), device)

    @each_fusion
    def test_a_gradient_for_each_sample(self, kernel, device, fusion):
        def per_sample(conv, x, *others):
            def loss(*arguments):
                return sum(result.sin().sum() for result in conv(*arguments))

            in_dims = (0, None, None, None)
            return torch.vmap(torch.func.grad(loss, (0, 1)), in_dims)(x.unsqueeze(1), *others)

        def written_out(x, weight, bias, states):
            options = {"bias": bias, "initial_states": states, "activation": fusion.activation}
            return replaced(fusion, oracle.conv, x, weight=weight, **options)

        x, *others = leaves(Memory(device), fusion, dtype=torch.float32)
        inputs = torch.cat([x, -x]), *others
        gradients = per_sample(flat_conv(kernel, fusion), *inputs)
        for got, want in zip(gradients, per_sample(written_out, *map(exact, inputs))):
            assert_close(got, want)


@each_model
class TestKernels:
    @pytest.mark.parametrize("pool_layout", ["cl", "cf"])
    def test_streaming(self, kernel, native, fusion, channels, width, pool_layout):
        memory, cuts = Memory(native.device), [0, 1, 3, 3, 4, 8, 29, 61]
        x = memory.randn((1, fusion.streams * channels, cuts[-1]), layout="cl")
        weight = memory.randn((channels, width))
        options = {"weight": weight, "activation": fusion.activation, "fuse": fusion.of(kernel)}

        def by_states(chunk, state):
            states = {"initial_states": state, "final_states_out": state}
            return kernel.causal_conv1d_fn(chunk, return_final_states=True, **states, **options)[0]

        def by_prefill(chunk, state):
            offsets = memory.place([0, chunk.shape[2]], torch.int32)
            return kernel.causal_conv1d_prefill(chunk, state, cu_seqlens=offsets, **options)

        by_update = functools.partial(kernel.causal_conv1d_update, **options)
        with on_fused_kernels(kernel, native):
            whole = fusion.outputs(kernel.causal_conv1d_fn(x, **options))
        tokens = [*range(9), 13]
        for step, ends in (
            (by_states, cuts),
            (by_prefill, cuts),
            (by_update, cuts),
            (by_update, tokens),
        ):
            state = memory.place(torch.zeros(1, channels, width - 1), x.dtype, pool_layout)
            with on_fused_kernels(kernel, native):
                chunks = [fusion.outputs(step(x[..., a:b], state)) for a, b in pairwise(ends)]
            for parts, want, normalised in zip(zip(*chunks), whole, fusion.normalised, strict=True):
                # The CPU's composition sums a head in any order.
                compare = assert_close if normalised and native.checks_index_values else assert_same
                compare(torch.cat(parts, 2), want[..., : ends[-1]])

    @pytest.mark.parametrize("cut_by", ["seq_idx", "cu_seqlens"])
    def test_a_nan_crosses_no_boundary(self, kernel, native, fusion, channels, width, cut_by):
        memory, tokens = Memory(native.device), torch.arange(40)
        x, weight, *_ = leaves(memory, fusion, channels, width, length=40)
        ids = torch.where(tokens < 33, (tokens >= 11).int() + (tokens >= 20), -1)[None]
        cuts = {cut_by: memory.place(ids if cut_by == "seq_idx" else [0, 11, 20, 33], torch.int32)}
        is_spoiled = ((ids[0] == 1) | (ids[0] < 0)).to(native.device)

        def run(junk):
            def spoil(tensor):
                return tensor.clone().masked_fill_(is_spoiled, junk)

            options = {"activation": fusion.activation, "fuse": fusion.of(kernel), **cuts}
            with on_fused_kernels(kernel, native):
                outs = fusion.outputs(kernel.causal_conv1d_fn(spoil(x), weight, **options))
                (dx,) = torch.autograd.grad(outs, x, [spoil(torch.ones_like(out)) for out in outs])
            return [result[..., ~is_spoiled] for result in (*outs, dx)]

        for got, want in zip(run(torch.nan), run(1.0), strict=True):
            assert want.isfinite().all()
            assert_same(got, want)

    def test_a_graph_replays_the_same_bits(self, kernel, native, fusion, channels, width):
        """With new values, forward and backward, so gradients are repeatable too."""
        memory = Memory(native.device)
        inputs = [each.detach() for each in leaves(memory, fusion, channels, width, length=70)]
        x, weight, _, states = inputs
        offsets = memory.place([0, 70], torch.int32)
        options = {"weight": weight, "activation": fusion.activation, "fuse": fusion.of(kernel)}

        def step():
            learned = [each.detach().requires_grad_() for each in inputs]
            results, pool = flat_conv(kernel, fusion)(*learned), states.clone()
            values = [result.detach() for result in results]
            prefilled = kernel.causal_conv1d_prefill(x, pool, cu_seqlens=offsets, **options)
            decoded = kernel.causal_conv1d_update(x[..., 0], pool, **options)
            gradients = torch.autograd.grad(results, learned, values)
            return *values, *gradients, *fusion.outputs(prefilled), *fusion.outputs(decoded), pool

        replay = capture(step, native.device)
        x.copy_(memory.values(*x.shape))
        offsets[1] = 50
        for got, want in zip(replay(), step(), strict=True):
            assert want.isfinite().all()
            assert_same(got, want)

"""DTensor inputs and the sequence-parallel helper on gloo ranks, against one process."""

import copy
import os
from datetime import timedelta
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from kernels import get_kernel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support import calls
from support.memory import Memory
from support.oracle import assert_close

ROWS, CHANNELS, LENGTH = 5, 7, 30  # Neither 2 nor 3 ranks divide the first two.


class Traffic(CommDebugMode):
    """Also lists the shape of each tensor that a collective sends."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = self.get_total_counts()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if self.get_total_counts() > before:
            self.sent.append((func.overloadpacket.__name__, tuple(args[0].shape)))
        return result


def problem(width=4, layout="cl", rows=ROWS):
    """The same on every rank."""
    memory = Memory("cpu")
    tensors = calls.leaves(memory, shape := (rows, CHANNELS, LENGTH), torch.float32, layout, width)
    # An id may come back inside one window, and -1 is padding.
    ids = torch.randint(-1, 3, (rows, LENGTH), generator=memory.generator)
    return dict(zip(("x", "weight", "bias"), tensors)), ids, memory.values(*shape)


def results_and_gradients(conv, leaves, **options):
    results = tree_leaves(conv(**leaves, **options, activation="silu", return_final_states=True))
    upstream = [result.detach() for result in results]
    return *results, *torch.autograd.grad(results, [*leaves.values()], upstream)


def assert_all_close(results, wanted):
    assert_close(tree_map_only(DTensor, DTensor.full_tensor, results), wanted)


def cuts_between_ranks(mesh, placements):
    return [placement for placement, size in zip(placements, mesh.shape, strict=True) if size > 1]


def filter_traffic(mesh, placements, plain_filter):
    """All that may travel: the gradients of the bias and the weight, where a rank lacks a part."""
    cuts = cuts_between_ranks(mesh, placements)
    if Shard(0) in cuts:
        collective, channels = "all_reduce", CHANNELS
    elif Shard(1) in cuts and plain_filter:
        collective, channels = "all_gather_into_tensor", -(-CHANNELS // mesh.size())
    else:
        return []
    return [(collective, (channels,)), (collective, (channels, 4))]


def check_dtensor(kernel, mesh, placements, ragged=False, plain_filter=False):
    leaves, ids, _ = problem(rows=1 if ragged else ROWS)
    options = {"cu_seqlens": torch.tensor([0, 2, 2, 9, 20, 28])} if ragged else {"seq_idx": ids}
    leaves["initial_states"] = Memory("cpu", 1).values(ROWS, CHANNELS, 3).requires_grad_()
    wanted = results_and_gradients(kernel.causal_conv1d_fn, leaves, **options)

    sharded = {}
    for name, tensor in leaves.items():
        if name in ("weight", "bias"):
            cut = [Shard(0) if p == Shard(1) else Replicate() for p in placements]
            sharded[name] = tensor if plain_filter else distribute_tensor(tensor, mesh, cut)
        else:
            sharded[name] = distribute_tensor(tensor, mesh, placements)
    with Traffic() as traffic:
        results = results_and_gradients(kernel.causal_conv1d_fn, sharded, **options)
    assert sorted(traffic.sent) == filter_traffic(mesh, placements, plain_filter)
    with Traffic() as control:  # An empty list means something only if a gather would show.
        sharded["x"].full_tensor()
    assert bool(control.sent) == any(p.is_shard() for p in cuts_between_ranks(mesh, placements))
    assert all(result.placements == tuple(placements) for result in results[:3])
    assert_all_close(results, wanted)


def dtensors(kernel, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    for placement, plain_filter in product([Shard(0), Shard(1), Replicate()], [False, True]):
        check_dtensor(kernel, mesh, [placement], plain_filter=plain_filter)
    check_dtensor(kernel, mesh, [Shard(1)], ragged=True)
    for shape in (ranks, 1), (1, ranks):
        check_dtensor(kernel, init_device_mesh("cpu", shape), [Shard(0), Shard(1)])

    x, weight, _ = (tensor.detach() for tensor in problem()[0].values())
    want = kernel.causal_conv1d_fn(x, weight, activation="silu", return_final_states=True)
    summand = DTensor.from_local(x / ranks, mesh, [Partial()])
    assert_close(kernel.causal_conv1d_fn(summand, weight, activation="silu").full_tensor(), want[0])
    states = distribute_tensor(torch.zeros_like(want[1]), mesh, [Shard(1)])
    sharded = distribute_tensor(x, mesh, [Shard(1)])
    kernel.causal_conv1d_fn(sharded, weight, None, None, states, True, states)
    assert_close(states.full_tensor(), want[1])
    with pytest.raises(ValueError, match=r"x must be .*causal_conv1d_sequence_parallel"):
        kernel.causal_conv1d_fn(distribute_tensor(x, mesh, [Shard(2)]), weight)


def fused_and_compiled_dtensors(kernel, ranks):
    mesh, conv = init_device_mesh("cpu", (ranks,)), kernel.causal_conv1d_fn
    fuses = [kernel.Gated(), kernel.Residual(), kernel.Split((4, 3), l2norm=(2, None))]
    for fuse, placement in product(fuses, [Shard(0), Shard(1)]):
        x = Memory("cpu").randn((ROWS, fuse._slices * CHANNELS, LENGTH), torch.float32, "cl")
        leaves = problem()[0] | {"x": x.requires_grad_()}
        sharded = leaves | {"x": distribute_tensor(x, mesh, [placement])}
        assert_all_close(*(results_and_gradients(conv, x, fuse=fuse) for x in (sharded, leaves)))

    compiled, leaves = torch.compile(conv, fullgraph=True, backend="aot_eager"), problem(rows=6)[0]
    cuts = {"x": Shard(0), "weight": Replicate(), "bias": Replicate()}
    sharded = {name: distribute_tensor(leaves[name], mesh, [cut]) for name, cut in cuts.items()}
    assert_all_close(results_and_gradients(compiled, sharded), results_and_gradients(conv, leaves))


def check_split(kernel, lengths, width, dilation, layout, with_ids, group=None):
    leaves, ids, dout = problem(width, layout)
    x, weight, bias = leaves.values()
    ids = ids if with_ids else None
    options = {"activation": "silu", "dilation": dilation}
    want = kernel.causal_conv1d_fn(x, weight, bias, ids, **options)
    want_dx, *want_dfilter = torch.autograd.grad(want, (x, weight, bias), dout)

    def piece(tensor):
        return None if tensor is None else tensor.split(lengths, -1)[dist.get_rank(group)]

    own = piece(x)
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as transfers:
        out = kernel.causal_conv1d_sequence_parallel(
            own, weight, bias, piece(ids), **options, group=group
        )
        dx, *dfilter = torch.autograd.grad(out, (own, weight, bias), piece(dout))
    moved = {op.tensor.shape[-1] for call in transfers.call_args_list for op in call.args[0]}
    assert moved == {(width - 1) * dilation} - {0}
    assert torch.equal(out, piece(want))
    assert_close(dx, piece(want_dx))
    for got, whole in zip(dfilter, want_dfilter, strict=True):
        dist.all_reduce(got := got.contiguous(), group=group)
        assert_close(got, whole)


def split_sequences(kernel, ranks):
    splits = {2: [(15, 15), (1, 29), (30, 0)], 3: [(10, 10, 10), (14, 2, 14), (1, 0, 29)]}
    filters = [(4, 1), (1, 1), (4, 3), (7, 2)]
    for lengths, taps, layout, with_ids in product(splits[ranks], filters, ["cf", "cl"], [0, 1]):
        check_split(kernel, lengths, *taps, layout, with_ids)
    last_two = dist.new_group([ranks - 2, ranks - 1])
    if dist.get_rank() >= ranks - 2:
        check_split(kernel, (13, 17), 4, 1, "cl", True, last_two)
    else:
        with pytest.raises(ValueError, match="group must"):
            kernel.causal_conv1d_sequence_parallel(**problem()[0], group=last_two)


def rounded_once(kernel, ranks):
    """Terms from different ranks nearly cancel, so a term that is rounded alone spoils the sum."""
    rank, ones = dist.get_rank(), torch.ones(1, 1, 2, dtype=torch.bfloat16)
    for ids, taps in product([None, torch.zeros(1, 2).long()], [[-1, 1.001], [-2, 1.001, 1.001]]):
        weight, x = torch.tensor([taps]), ones.clone().requires_grad_()
        whole = ones.repeat(1, 1, ranks).requires_grad_()
        kernel.causal_conv1d_fn(whole, weight).sum().backward()
        kernel.causal_conv1d_sequence_parallel(x, weight, None, ids).sum().backward()
        torch.testing.assert_close(x.grad, whole.grad.split(2, 2)[rank], rtol=2**-7, atol=0)

    # With ids, the first output of a piece is computed apart from the others.
    x, ids = ones.repeat(1, 1, 2), torch.zeros(1, 4).long()
    weight, bias = (torch.ones(size).bfloat16().requires_grad_() for size in ((1, 2), (1,)))
    dout = torch.tensor([[[-256, 256, 1, 0]]]).bfloat16()
    kernel.causal_conv1d_sequence_parallel(x, weight, bias, ids).backward(dout)
    assert weight.grad[0, 1] == bias.grad == 1

    mesh = init_device_mesh("cpu", (ranks,))
    weight = torch.ones(1, 1).bfloat16().requires_grad_()
    x = DTensor.from_local(ones, mesh, [Shard(0)])
    dout = torch.tensor([[[[256, 1], [-256, 0], [0, 0]][rank]]]).bfloat16()
    kernel.causal_conv1d_fn(x, weight).backward(DTensor.from_local(dout, mesh, [Shard(0)]))
    assert weight.grad == 1


def sharded_module(kernel, ranks):
    """FSDP2 averages the ranks' gradients."""
    torch.manual_seed(0)
    whole, x = kernel.CausalConv1d(CHANNELS, activation="silu"), torch.randn(ranks, 9, CHANNELS)
    sharded = fully_shard(copy.deepcopy(whole), mesh=init_device_mesh("cpu", (ranks,)))
    states, state, own = whole.new_state(ranks), sharded.new_state(1), [dist.get_rank()]
    for chunk in x.split(5, 1):
        got, want = sharded(chunk[own], state), whole(chunk, states)
        assert torch.equal(got, want[own]) and torch.equal(state, states[own])
        got.square().sum().backward()
        (want.square().sum() / ranks).backward()
    assert_all_close(*([each.grad for each in conv.parameters()] for conv in (sharded, whole)))

    kernel.use_in(plain := torch.nn.Conv1d(CHANNELS, CHANNELS, 4, groups=CHANNELS))
    want = torch.autograd.grad(plain(x.mT).square().sum() / ranks, plain.weight)
    fully_shard(plain, mesh=init_device_mesh("cpu", (ranks,)))(x[own].mT).square().sum().backward()
    assert_all_close([plain.weight.grad], want)


def run_rank(rank, ranks, store):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    patience = timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{store}", patience, ranks, rank)
    backend = None if torch.cuda.is_available() else "cpu"
    kernel = get_kernel("kernels-community/causal-conv1d", version=3, backend=backend)
    checks = split_sequences, rounded_once, dtensors, fused_and_compiled_dtensors, sharded_module
    for check in checks:
        check(kernel, ranks)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_with_one_process(ranks, tmp_path):
    """One test for all the checks, as starting the ranks takes longer than they do."""
    torch.multiprocessing.spawn(run_rank, (ranks, tmp_path / "store"), nprocs=ranks)

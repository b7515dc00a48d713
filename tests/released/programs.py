"""Checks the installed `causal_conv1d` against programs that a release's pip package exported.

    python programs.py                # loads and runs every saved program
    python programs.py --save COMMIT  # at a new release, under the oldest supported torch

Each file holds its inputs, and the results and gradients that the release gave for them.
"""

import argparse
import inspect
import json
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import causal_conv1d as package

SPLIT = package.Split((4, 4), l2norm=(2, None))


def conv(x, weight, bias, seq_idx, states):
    return package.causal_conv1d_fn(x, weight, bias, seq_idx, states, True, activation="silu")


def varlen_conv(x, weight, cu_seqlens):
    return package.causal_conv1d_fn(x, weight, activation="relu", cu_seqlens=cu_seqlens, dilation=2)


def carried_states(x, weight, buffer):
    return package.causal_conv1d_fn(x, weight, None, None, buffer, True, buffer)[0]


def backward(x, weight, bias, seq_idx, states):
    function = package.cpp_functions.causal_conv1d_bwd_function
    return tuple(function(x, weight, bias, x * 2, seq_idx, states, states * 3, None, True, True))


def update(x, pool, weight, bias, counts, slot):
    return package.causal_conv1d_update(x, pool, weight, bias, "silu", counts, slot)


def prefill(x, pool, weight, cu_seqlens, slots, resumed):
    indices = {"cu_seqlens": cu_seqlens, "conv_state_indices": slots, "has_initial_state": resumed}
    return package.causal_conv1d_prefill(x, pool, weight, **indices)


def varlen_states(x, cu_seqlens):
    return package.causal_conv1d_varlen_states(x[0].T, cu_seqlens, 3)


def chain(x, pool, weight, bias, cu_seqlens, slots, rejected):
    indices = {"cu_seqlens": cu_seqlens, "conv_state_indices": slots, "num_rejected": rejected}
    return package.causal_conv1d_draft(x, pool, weight, bias, "silu", **indices)


def tree(x, pool, weight, parents, windows):
    options = {"num_rejected": 0, "parents": parents, "windows": windows}
    return package.causal_conv1d_draft(x, pool, weight, **options)


def vllm_chain(x, pool, weight, slots, accepted, cu_seqlens):
    function = package.engines.vllm.causal_conv1d_update
    return function(x[0].T, pool, weight, None, True, slots + 1, accepted, cu_seqlens)


def sglang_tree(x, pool, weight, slot, windows, children, siblings, parents):
    function = package.engines.sglang.causal_conv1d_update
    links = children, siblings, parents
    return function(x, pool, weight, None, True, None, slot, None, windows, slot * 0, *links)


def fused(projection, weight, bias, states):
    function = package.causal_conv1d_fn
    return function(projection, weight, bias, None, states, True, fuse=package.Gated())


def fused_backward(x, weight, bias):
    q, v = package.causal_conv1d_fn(x, weight, bias, activation="silu", fuse=SPLIT)
    return torch.autograd.grad((q, v), (weight,), (v.detach(), q.detach()))


def fused_update(x, pool, weight, slot):
    options = {"conv_state_indices": slot, "fuse": package.Residual()}
    return package.causal_conv1d_update(x, pool, weight, **options)


def fused_prefill(x, pool, weight, cu_seqlens, slots, resumed):
    indices = {"cu_seqlens": cu_seqlens, "conv_state_indices": slots, "has_initial_state": resumed}
    return package.causal_conv1d_prefill(x, pool, weight, None, "silu", **indices, fuse=SPLIT)


def fused_draft(projection, pool, weight, cu_seqlens, slots, rejected):
    indices = {"cu_seqlens": cu_seqlens, "conv_state_indices": slots, "num_rejected": rejected}
    return package.causal_conv1d_draft(projection, pool, weight, **indices, fuse=package.Gated())


PROGRAMS = [conv, varlen_conv, carried_states, backward, update, prefill, varlen_states]
PROGRAMS += [chain, tree, vllm_chain, sglang_tree]
PROGRAMS += [fused, fused_backward, fused_update, fused_prefill, fused_draft]


def example_inputs(function):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if function.__name__.startswith("fused") else torch.float32
    inputs = {
        "x": torch.randn(1, 6, 8, dtype=dtype).mT,
        "projection": torch.randn(1, 6, 24, dtype=dtype).mT,
        "weight": torch.randn(8, 3, dtype=dtype),
        "bias": torch.randn(8, dtype=dtype),
        "states": torch.randn(1, 8, 2, dtype=dtype),
        "buffer": torch.randn(1, 8, 2),
        "pool": torch.randn(4, 8, 7, dtype=dtype),
        "windows": torch.randn(1, 6, 8, 2),
        "seq_idx": torch.tensor([[0, 0, -1, 1, 1, 1]]),
        "cu_seqlens": torch.tensor([0, 2, 6]),
        "counts": torch.tensor([3]),
        "slot": torch.tensor([2]),
        "slots": torch.tensor([2, 0]),
        "resumed": torch.tensor([True, False]),
        "accepted": torch.tensor([3, 1]),
        "rejected": torch.tensor([2, 0]),
        "parents": torch.tensor([[0, 0, 0, 1, 2, 4]]),
        "children": torch.tensor([[1, 3, -1, 4, -1, -1]]),
        "siblings": torch.tensor([[-1, 2, -1, -1, 5, -1]]),
    }
    trained = conv, varlen_conv, carried_states, update, fused, fused_backward
    inputs["weight"].requires_grad_(function in trained)
    return tuple(inputs[name] for name in inspect.signature(function).parameters)


def results_of(program):
    """The outputs, the inputs as the call leaves them, and the gradients or their refusal."""
    inputs = [
        each.detach().clone().requires_grad_(each.requires_grad)
        for each in program.example_inputs[0]
    ]
    leaves = [each for each in inputs if each.requires_grad]
    outputs = tree_leaves(program.module()(*inputs))
    results = [*outputs, *inputs]
    if outputs[0].requires_grad:
        try:
            results += torch.autograd.grad(outputs[0].sum(), leaves)
        except RuntimeError as error:
            assert "have no gradient" in str(error), error
    return results


def exported(function):
    inputs = example_inputs(function)
    if function is fused_backward:  # `export` can't trace `autograd.grad`.
        graph = make_fx(function, tracing_mode="fake")(*inputs)
        return torch.export.export(graph, tuple(each.detach() for each in inputs))

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    # torch 2.10 can't load a program in which an adapter turns gradients off.
    with torch.set_grad_enabled(any(each.requires_grad for each in inputs)):
        return torch.export.export(Module(), inputs)


def save(folder):
    package._run.ops.FUSING_DEVICE_TYPES = ("cpu",)  # Or only a GPU's program has a fused op.
    programs = {function.__name__: exported(function) for function in PROGRAMS}
    programs["functional_prefill"] = programs["prefill"].run_decompositions()
    folder.mkdir(exist_ok=True)
    for name, program in programs.items():
        for node in (n for module in program.graph_module.modules() for n in module.graph.nodes):
            node.meta.pop("stack_trace", None)  # It holds local paths.
            node.meta.pop("from_node", None)
        results = {"results": json.dumps([each.tolist() for each in results_of(program)])}
        torch.export.save(program, folder / f"{name}.pt2", extra_files=results)
    ops = torch._C._dispatch_get_all_op_names()
    names = sorted(op.partition("::")[2] for op in ops if op.startswith("causal_conv1d::"))
    (folder / "schemas.txt").write_text("".join(f"{schema_of(name)}\n" for name in names))


def schema_of(name):
    return str(getattr(torch.ops.causal_conv1d, name).default._schema)


def with_changes(path, inputs, stored):
    """The stored results, with the changes that CHANGELOG.md lists."""
    # These two have the ids 0 0 0 1 1 -1, so their final state is now the tokens 3 and 4.
    if path.match("5fca093/conv.pt2"):
        stored[1] = inputs[0][..., 3:5]
    if path.match("5fca093/backward.pt2"):
        stored[0][..., 3:5] += inputs[4] * 3
    return stored


def check(folder):
    for schema in (folder / "schemas.txt").read_text().splitlines():
        arguments, results = schema.rsplit(") -> ", 1)
        present = schema_of(schema.partition("::")[2].partition("(")[0])
        # Further arguments may follow. Running the programs shows that they have defaults.
        assert present.startswith(arguments) and present.endswith(f") -> {results}"), present
    for path in sorted(folder.glob("*.pt2")):
        files = {"results": ""}
        program = torch.export.load(path, extra_files=files)
        results = results_of(program)
        pairs = zip(results, json.loads(files["results"]), strict=True)
        stored = [got.new_tensor(values) for got, values in pairs]
        wanted = with_changes(path, program.example_inputs[0], stored)
        torch.testing.assert_close(results, wanted, msg=path.name)
        print(f"{folder.name}/{path.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="COMMIT")
    if folder := parser.parse_args().save:
        save(Path(__file__).parent / folder)
    else:
        for schemas in Path(__file__).parent.glob("*/schemas.txt"):
            check(schemas.parent)

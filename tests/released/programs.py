"""Checks the installed `causal_conv1d` against programs that a release's pip package exported.

    python programs.py                # loads and runs every saved program
    python programs.py --save FOLDER  # at a new release, under the oldest supported torch

Each file holds its inputs, and the results and gradients that the release gave for them.
"""

import argparse
import json
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import causal_conv1d as package


def conv(x, weight, bias, seq_idx, states):
    return package.causal_conv1d_fn(x, weight, bias, seq_idx, states, True, activation="silu")


def varlen_conv(x, weight, cu_seqlens):
    return package.causal_conv1d_fn(x, weight, activation="relu", cu_seqlens=cu_seqlens, dilation=2)


def carried_states(x, weight, buffer):
    return package.causal_conv1d_fn(x, weight, None, None, buffer, True, buffer)[0]


def backward(x, weight, bias, seq_idx, states):
    function = package.cpp_functions.causal_conv1d_bwd_function
    return tuple(function(x, weight, bias, x * 2, seq_idx, states, states * 3, None, True, True))


def update(x, pool, weight, bias, counts, slots):
    return package.causal_conv1d_update(x, pool, weight, bias, "silu", counts, slots)


def prefill(x, pool, weight, cu_seqlens, slots, resumed):
    indices = {"cu_seqlens": cu_seqlens, "conv_state_indices": slots, "has_initial_state": resumed}
    return package.causal_conv1d_prefill(x, pool, weight, **indices)


def varlen_states(x, cu_seqlens):
    return package.causal_conv1d_varlen_states(x[0].T, cu_seqlens, 3)


def example_inputs(function):
    torch.manual_seed(0)
    inputs = {
        "x": torch.randn(1, 6, 2).mT,
        "weight": torch.randn(2, 3),
        "bias": torch.randn(2),
        "states": torch.randn(1, 2, 2),
        "buffer": torch.randn(1, 2, 2),
        "pool": torch.randn(3, 2, 4),
        "seq_idx": torch.tensor([[0, 0, 0, 1, 1, -1]]),
        "cu_seqlens": torch.tensor([0, 2, 6]),
        "counts": torch.tensor([3]),
        "slots": torch.tensor([2] if function is update else [2, 0]),
        "resumed": torch.tensor([True, False]),
    }
    inputs["weight"].requires_grad_(function in (conv, varlen_conv, carried_states, update))
    return tuple(inputs[name] for name in function.__code__.co_varnames if name in inputs)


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
    return [result.double().tolist() for result in results]


def exported(function):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    return torch.export.export(Module(), example_inputs(function))


def save(folder):
    functions = conv, varlen_conv, carried_states, backward, update, prefill, varlen_states
    programs = {function.__name__: exported(function) for function in functions}
    programs["functional_prefill"] = programs["prefill"].run_decompositions()
    folder.mkdir()
    for name, program in programs.items():
        for node in (n for module in program.graph_module.modules() for n in module.graph.nodes):
            node.meta.pop("stack_trace", None)  # It holds local paths.
            node.meta.pop("from_node", None)
        results = {"results": json.dumps(results_of(program))}
        torch.export.save(program, folder / f"{name}.pt2", extra_files=results)
    ops = torch._C._dispatch_get_all_op_names()
    names = sorted(op.partition("::")[2] for op in ops if op.startswith("causal_conv1d::"))
    (folder / "schemas.txt").write_text("".join(f"{schema_of(name)}\n" for name in names))


def schema_of(name):
    return str(getattr(torch.ops.causal_conv1d, name).default._schema)


def check(folder):
    for schema in (folder / "schemas.txt").read_text().splitlines():
        arguments, results = schema.rsplit(") -> ", 1)
        present = schema_of(schema.partition("::")[2].partition("(")[0])
        # Further arguments may follow. Running the programs shows that they have defaults.
        assert present.startswith(arguments) and present.endswith(f") -> {results}"), present
    for path in sorted(folder.glob("*.pt2")):
        files = {"results": ""}
        results = results_of(torch.export.load(path, extra_files=files))
        for got, want in zip(results, json.loads(files["results"]), strict=True):
            torch.testing.assert_close(torch.tensor(got), torch.tensor(want), msg=path.name)
        print(f"{folder.name}/{path.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    if folder := parser.parse_args().save:
        save(folder)
    else:
        for schemas in Path(__file__).parent.glob("*/schemas.txt"):
            check(schemas.parent)

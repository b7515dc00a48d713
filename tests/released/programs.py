"""Checks the installed `causal_conv1d` against programs that a release's pip package exported.

    python programs.py                # loads and runs every saved program
    python programs.py --save COMMIT  # at a new release, under the oldest supported torch

Each file holds its inputs, and the results and gradients that the release gave for them.
"""

import argparse
import json
import sys
from itertools import product
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import causal_conv1d as package


def calls():
    """Those that a release saves, by name. Together they take each op that a program can hold."""
    sys.path.append(str(Path(__file__).parents[1]))
    from support.calls import NAMES, POOL_NAMES, Call, valid_call
    from support.engine_calls import sglang_verify, vllm_drafts
    from support.fusions import SMALL, UNFUSED
    from support.memory import Memory

    for name, fusion in [*product(NAMES, [UNFUSED]), *product(["fn", *POOL_NAMES], SMALL)]:
        call = valid_call(package, Memory("cpu"), name, fusion, dilation=2, length=6)
        if name in ("fn", "ragged", "update"):
            call["weight"].requires_grad_()
        if name == "ragged":
            call["activation"] = "relu"
        yield f"{type(fusion).__name__.lower()}_{name}", call
    for step in (vllm_drafts(), sglang_verify(tree=True)):
        yield step.adapter, Call(step.ours(package), None, step.arguments("cpu", torch.float32))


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


def exported(call, with_backward=False):
    inputs = tuple(call.tensors.values())

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            given = dict(zip(call.tensors, inputs))
            results = tree_leaves(call.function(**{**call, **given}))
            if with_backward:
                return torch.autograd.grad(results, given["weight"], [r.detach() for r in results])
            return tuple(results)

    if with_backward:  # `export` can't trace `autograd.grad`.
        graph = make_fx(Module(), tracing_mode="fake")(*inputs)
        return torch.export.export(graph, tuple(each.detach() for each in inputs))
    # torch 2.10 can't load a program in which an adapter turns gradients off.
    with torch.set_grad_enabled(any(each.requires_grad for each in inputs)):
        return torch.export.export(Module(), inputs)


def save(folder):
    package._run.ops.FUSING_DEVICE_TYPES = ("cpu",)  # Or only a GPU's program has a fused op.
    programs = {name: exported(call) for name, call in calls()}
    programs["split_backward"] = exported(dict(calls())["split_fn"], with_backward=True)
    programs["functional_prefill"] = programs["unfused_prefill"].run_decompositions()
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

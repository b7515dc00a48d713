"""Compiled graphs and CUDA graphs. On the CPU a stand-in replays, so a test reads the same."""

import torch


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def compiled_if(is_compiled, function, **options):
    torch.compiler.reset()
    return compiled(function, **options) if is_compiled else function


def capture(step, device):
    """Returns a function that replays `step`."""
    if device == "cpu":
        return step
    step()  # A backend may load or compile code on its first call.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay

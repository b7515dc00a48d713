"""Compiled graphs and CUDA graphs. On the CPU a stand-in replays, so a test reads the same."""

import torch


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def capture(step, device, changes=()):
    """Returns a function that replays `step`. The tensors in `changes` are left as they were."""
    if device == "cpu":
        return step
    saved = [tensor.clone() for tensor in changes]
    step()  # A backend may load or compile code on its first call.
    for tensor, values in zip(changes, saved):
        tensor.copy_(values)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay

"""CUDA graphs, with a stand-in for the CPU so that a test reads the same on both."""

import torch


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

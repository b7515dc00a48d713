"""Several routes fall back to PyTorch in silence, so each test counts the kernel's calls."""

import collections
import copy
import sys

import pytest
import torch
from kernels import use_kernel_mapping
from model_inputs import LENGTHS, marks_for, tokens

PACKAGES = "causal_conv1d", "mamba_ssm", "fla"


@pytest.fixture(autouse=True)
def _exact_and_offline(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if not torch.cuda.is_available():  # `kernels` would look for the variant of torch's build.
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.setattr(torch.version, "hip", None)
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def _nothing_else_installed(request, monkeypatch):
    """Only a file that is named after one of the `PACKAGES` can import it."""
    packages = [name for name in PACKAGES if not request.path.stem.endswith(name)]
    for name in [*packages, *sys.modules]:
        if name.partition(".")[0] in packages:
            monkeypatch.setitem(sys.modules, name, None)
    with use_kernel_mapping({}, inherit_mapping=False):
        yield


@pytest.fixture
def pair(kernel, device):
    """A function that returns a stock model, given or by its name, and a copy after `use_in`."""
    from model_runs import Pair  # The other libraries' tests need no transformers.
    from tiny_models import tiny_model

    def pair(name, **settings):
        stock = tiny_model(name, device, **settings) if isinstance(name, str) else name.to(device)
        kernel.use_in(model := copy.deepcopy(stock))
        return Pair(stock, model)

    return pair


@pytest.fixture
def ids(device):
    """A packed row."""
    return tokens(device, sum(LENGTHS), rows=1)


@pytest.fixture
def marks(device):
    return marks_for(LENGTHS, device)


@pytest.fixture
def positions(marks):
    return marks["position_ids"]


@pytest.fixture
def calls(kernel, device, monkeypatch):
    """How often each op of the device's backend has run."""
    counts = collections.Counter()
    key = torch.empty(0, device=device).device
    backend = kernel._backends.BACKENDS[key]

    def count(method, name_of):
        run = getattr(backend, method)

        def counted(*arguments):
            results = run(*arguments)
            if len(results) or method != "serve":  # A declined call comes again, unfused.
                counts[name_of(*arguments)] += 1
            return results

        monkeypatch.setattr(backend, method, counted)

    count("serve", lambda call: kernel._core.kinds.KINDS[type(call)].name)
    if isinstance(backend, kernel._backends.native.NativeBackend):  # Others go through `serve`.
        count("plain_forward", lambda *_: "forward")
        count("plain_update", lambda *_: "update")
    return counts


@pytest.fixture(params=[True, False], ids=["dynamo", "TorchScript"])
def export(request, tmp_path):
    """A function that returns a model's kinds of ONNX nodes, and a function that runs them."""
    import onnx
    from onnxruntime import InferenceSession

    def export(model, inputs, axes):
        path, dynamo = tmp_path / "model.onnx", request.param
        options = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "input_names": list(axes)}
        torch.onnx.export(model.eval(), inputs, path, dynamo=dynamo, **options)
        nodes = onnx.load(path).graph.node
        assert {node.domain for node in nodes} == {""}
        session = InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(*inputs):
            feed = {name: x.cpu().numpy() for name, x in zip(axes, inputs)}
            return [torch.tensor(out, device=inputs[0].device) for out in session.run(None, feed)]

        return [node.op_type for node in nodes], run

    return export

"""The serving engines' own functions, on these kernels. Neither module imports its engine."""

# As in the package's other public modules, imports take only the forms `from . import name` and
# `from .. import name`.
from . import _comparison, _handed_back, _sglang_dispatch, sglang, vllm  # noqa: F401

__all__ = ["sglang", "vllm"]

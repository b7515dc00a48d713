"""`kernels benchmark` runs on this repository, and verifies every workload."""

import json
from pathlib import Path

from kernels._internals.cli import main


def test_every_workload_is_verified(kernel, tmp_path, monkeypatch):
    (tmp_path / "build").symlink_to(Path(kernel.__file__).parents[1])
    (tmp_path / "benchmarks").symlink_to(Path(__file__).parents[2] / "benchmarks")
    options = ["--iterations", "2", "--warmup", "0", "--output", tmp_path / "results.json"]
    monkeypatch.setattr("sys.argv", ["kernels", "benchmark", *map(str, [tmp_path, *options])])
    main()
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    verified = {result["workload"] for result in results if result["verified"]}
    names = ("base", "large", "xlarge", "prefill", "decode", "gated", "residual", "split")
    assert verified == {f"CausalConv1d.{name}" for name in names}

"""The model benchmark runs at a tiny size. It stops by itself if a model misses the kernel."""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks/compare_model.py"


def test_each_model_and_contender_gets_four_times():
    sizes = ["--width", "64", "--batch", "1", "--length", "8", "--rounds", "1"]
    result = subprocess.run(
        [sys.executable, SCRIPT, *sizes],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    table = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if "| " in line]
    times = {(row[0], row[1]): [float(cell) for cell in row[2:6]] for row in table[1:]}
    assert times.keys() >= set(product(["LFM2", "Qwen3.5"], ["Stock PyTorch", "use_in"]))
    assert all(len(row) == 4 and min(row) > 0 for row in times.values())

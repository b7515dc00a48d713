"""Checks for contributors. Run each from the checkout's root, as in `python -m tools.emulate`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))  # for buildlib

"""Run `python -m benchmarks`. The hub runs benchmark.py alone, which imports nothing from here."""

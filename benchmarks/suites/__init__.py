"""The suites, by the names that the command takes."""

from functools import partial

from ..harness import Suite
from ..workload import cases_of
from . import convolution, cpu, engines, fusions, models, neighbours, steps, sweeps, tuning

SUITES = {
    "kernel": Suite(convolution.models_calls),
    "packed": Suite(lambda _: cases_of(convolution.PACKED, convolution.PEERS)),
    "filters": Suite(convolution.filters),
    "ragged": Suite(lambda _: cases_of(convolution.RAGGED, convolution.PEERS)),
    "backends": Suite(convolution.backends),
    "sweep": Suite(sweeps.sequences),
    "decode-sweep": Suite(sweeps.updates),
    "fused-training": Suite(fusions.training),
    "fused-serving": Suite(fusions.serving),
    "engines": Suite(engines.cases),
    "neighbours": Suite(neighbours.cases, report=steps.report),
    "steps": Suite(steps.cases, report=steps.report),
    "models": Suite(models.cases, device=None),
    "encoders": Suite(partial(models.cases, encoders=True), device=None),
    "tuning": Suite(tuning.cases, report=tuning.report),
    "cpu": Suite(cpu.cases, device="cpu"),
}

"""Runs the machine code of an AMD architecture in an interpreter. Needs no AMD card.

`test` runs the tests, and passes other arguments to pytest. `count` gives the vector instructions
for each element, and the waves for each SIMD, of a model's calls; it fails on one over its budget.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from buildlib import ROOT, exit_on_build_error, manifest
from tools.amd_interpreter.build import SOURCES, build_interpreted, build_runtime, environment

BUDGETS = manifest.read("tools/amd_interpreter/budgets.toml")
COLUMNS = ("slots", "waves", "accesses", "stalls")
Counts = dict[str, dict[str, float]]


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """That of child processes too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)


def run_tests(env: dict[str, str], pytest_args: list[str]) -> int:
    # Pytest's usual capture would lose the interpreter's last words.
    command = (sys.executable, "-m", "pytest", "-q", "--capture=sys", *pytest_args)
    status = subprocess.run(command, cwd=ROOT, env=env).returncode
    launches = list(map(json.loads, Path(env["AMD_LAUNCH_LOG"]).read_text().splitlines()))
    if not launches:
        sys.exit("no test launched a kernel")
    reached = len({launch["kernel"] for launch in launches})
    print(f"{len(launches)} launches reached {reached} of {launches[0]['kernels']} kernels")
    return status


def over_budget(counts: Counts, budgets: Counts) -> Iterator[str]:
    for row in (row for row in counts if row in budgets):
        count, budget = counts[row], budgets[row]
        for cost in ("slots", "accesses", "stalls"):
            if count[cost] > budget[cost]:
                yield f"{row} takes {count[cost]} {cost}, over its budget of {budget[cost]}"
        if count["waves"] < budget["waves"]:
            yield f"{row} has {count['waves']} waves, under its budget of {budget['waves']}"


def run_count(env: dict[str, str], budgets: Counts, names: list[str], as_json: bool) -> int:
    command = (sys.executable, str(SOURCES / "count.py"), *names)
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        return result.returncode
    counts = json.loads(result.stdout)
    if as_json:
        brief = {row: {key: counts[row][key] for key in ("slots", "waves")} for row in counts}
        print(json.dumps(brief, indent=2))
    else:
        print(" " * 24, *(f"{column:>8}" for column in COLUMNS))
        for row, count in counts.items():
            print(f"{row:24}", *(f"{count[column]:8g}" for column in COLUMNS))
    faults = list(over_budget(counts, budgets))
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("arch", choices=BUDGETS)
    add("job", choices=("test", "count"))
    add("--units", type=int, default=0, help="compute units; default: those of the real card")
    add("--order", type=int, choices=(1, -1), default=1, help="-1 runs the last wave first")
    add("--json", action="store_true", help="print the slots and waves as JSON")
    add("--workload", action="append", default=[], help="count only this one, such as Split")
    add("--profile", type=Path, help="list each launch there, with each instruction's count")
    add("--reuse", type=Path, help="take the kernels from this --out of check_rocm.py, as they are")
    add("--out", type=Path, default=ROOT / ".build/amd", help="where to build")
    add("--jobs", type=int, help="compilers to run at once")
    args, others = parser.parse_known_args()
    if others and args.job == "count":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return args, others


def main() -> None:
    args, pytest_args = parse_arguments()
    out = args.out.resolve()
    with exit_on_build_error(), stdout_to_stderr():
        runtime = build_runtime(out / "interpreter", args.jobs)
        build_interpreted(args.arch, out / args.arch, args.reuse, args.jobs)
    env = environment(runtime, args.arch, args.units, args.order)
    env["LOCAL_KERNELS"] = f"{manifest.read()['general']['hub']['repo-id']}={out / args.arch}"
    if args.profile:
        args.profile.write_text("")
        env["AMD_PROFILE"] = str(args.profile.resolve())
    with tempfile.NamedTemporaryFile() as log:
        env["AMD_LAUNCH_LOG"] = log.name
        if args.job == "test":
            sys.exit(run_tests(env, pytest_args))
        # The budgets are for the real card.
        sys.exit(run_count(env, {} if args.units else BUDGETS[args.arch], args.workload, args.json))


if __name__ == "__main__":
    main()

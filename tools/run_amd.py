"""Runs the machine code of an AMD architecture in an interpreter. Needs no AMD card.

`test` runs the tests, and passes other arguments to pytest. `count` gives the vector instructions
for each element, and the waves for each SIMD, of a model's calls; it fails on one over its budget.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, BuildError, ninja
from buildlib.library import build_library, compile_steps
from buildlib.rocm import find_rocm, host_gcc_flags, rocm_toolchain
from buildlib.toolchain import host_toolchain
from buildlib.variant import build_variant, work_folder
from tools.amd_interpreter.kernels import CARDS, write_kernels
from tools.common import run_pytest, run_python, sources

# The interpreter's fused products must be the kernel's own.
FLAGS = ("-std=c++23", "-O2", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fPIC")


def build_runtime(work: Path) -> Path:
    """Returns the library that stands in for HIP's."""
    rocm = find_rocm()
    clang = (str(rocm.tool("clang++")), *host_gcc_flags(), *FLAGS, "-Wall")
    hip = ("-D__HIP_PLATFORM_AMD__", "-isystem", str(rocm.root / "include"))
    paths = {path.name: path for path in sorted(ROOT.glob("tools/amd_interpreter/*.cpp"))}
    steps = compile_steps(replace(host_toolchain(), cxx=(*clang, *hip)), {"src": paths}, paths)
    objects = [step.output for step in steps]
    link = ninja.link_step((*clang, "-shared", "-Wl,-Bsymbolic"), objects, "interpreter.so")
    ninja.run([*steps, link], work)
    return work / link.output


def build_interpreted(arch: str, out: Path, reuse: Path | None) -> Path:
    """Links the ROCm build's own kernels to the CPU's binding. HIP's symbols stay undefined."""
    toolchain = rocm_toolchain([arch])
    work = work_folder(toolchain, reuse or out)
    if not reuse:
        build_library(toolchain, work)
    objects = tuple(work / f"objects/{name}.o" for name in sources("rocm"))
    if not all(path.exists() for path in objects):
        raise BuildError(f"{reuse} holds no ROCm build of these sources")
    linked = replace(host_toolchain(), kernels="rocm", kernel_objects=objects)
    return next(build_variant(linked, out).glob("*.so"))


def variables(runtime: Path, out: Path, arch: str, units: int, order: int) -> dict[str, str]:
    """Those that runtime.cpp reads. 0 units are as many as the real card has."""
    return {
        "LD_PRELOAD": str(runtime),
        "EMULATED_GPU": f"{CARDS[arch].wave_size},{units or CARDS[arch].units},{order}",
        "AMD_KERNELS": str(out / "kernels"),
        "AMD_LAUNCH_LOG": str(out / "launches"),
        "OMP_NUM_THREADS": "1",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("arch", choices=CARDS)
    add("job", choices=("test", "count"))
    add("--units", type=int, default=0, help="compute units; default: those of the real card")
    add("--order", type=int, choices=(1, -1), default=1, help="-1 runs the last wave first")
    add("--profile", type=Path, help="list each launch there, with each instruction's count")
    add("--reuse", type=Path, help="take the kernels from this --out of check_rocm.py, as they are")
    add("--out", type=Path, default=ROOT / ".build/amd", help="where to build")
    args, others = parser.parse_known_args()
    out, runtime = args.out.resolve() / args.arch, build_runtime(args.out.resolve() / "interpreter")
    write_kernels(build_interpreted(args.arch, out, args.reuse), args.arch, out / "kernels")
    env = variables(runtime, out, args.arch, args.units, args.order)
    (log := out / "launches").write_text("")
    if args.profile:
        args.profile.write_text("")
        env["AMD_PROFILE"] = str(args.profile.resolve())
    if args.job == "count":  # The budgets are for the real card.
        budgets = [] if args.units else ["--budgets", args.arch]
        return run_python(out, env, "-m", "tools.amd_interpreter.count", *budgets, *others)
    run_pytest(out, env, *others)
    if not (launched := [line.split()[0] for line in log.read_text().splitlines()]):
        raise BuildError("no test launched a kernel")
    kernels = list(out.glob("kernels/*"))
    print(f"{len(launched)} launches reached {len(set(launched))} of {len(kernels)} kernels")


if __name__ == "__main__":
    main()

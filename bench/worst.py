"""For a profiler: of each GPU target that a run fell short of, call the worst case once, and its first rival.

ncu --profile-from-start off --clock-control none python bench/worst.py results.json
"""

import argparse
import contextlib
from pathlib import Path

import cupy

import records
from gpu import Gpu
from harness import Unserved
from targets import judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="from bench/run.py on this GPU")
    report = records.load(parser.parse_args().json)
    if report["device"] != "cuda":
        parser.error("that run was on the CPU")
    gpu = Gpu(report["tiny"], cublas=bool(report["machine"]["cublasLt"]))
    entries = {entry.name: entry for entry in gpu.entries()}
    names = dict.fromkeys(verdict.worst_first[0] for verdict in judge(report, None) if verdict.misses)
    if unknown := names.keys() - entries.keys():
        parser.error(f"that run has cases that this suite lacks: {'; '.join(sorted(unknown))}")
    for name in names:
        print(f"== {name}", flush=True)
        case = entries[name].make()
        contenders = [case.ours]
        with contextlib.suppress(Unserved):
            contenders += [make() for make in list(case.rivals.values())[:1]]
        for contender in contenders:
            contender.runs[0]()
            gpu.stream.synchronize()
            cupy.cuda.runtime.profilerStart()
            contender.runs[0]()
            gpu.stream.synchronize()
            cupy.cuda.runtime.profilerStop()
        gpu.tidy()
    print(f"{len(names)} cases")


if __name__ == "__main__":
    main()

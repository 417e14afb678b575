"""Time mixprec beside its rivals: on the GPU if there is one, else on the CPU."""

import argparse
import json
from pathlib import Path

import cpu_cases
import harness
import mixprec as mxp
from mixprec import _native


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if mxp.cuda_available() else "cpu")
    parser.add_argument("--only", default="", metavar="TEXT", help="time only the cases whose name holds this")
    parser.add_argument("--rounds", type=int, default=9, help="samples for each contender; the median is reported")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--instructions", choices=_native.cpu_levels(), default=_native.get_cpu_level())
    parser.add_argument("--every-plan", action="store_true", help="also time a GPU product's runner-up tiles")
    parser.add_argument("--no-cublas", action="store_true", help="leave out cuBLAS")
    parser.add_argument("--tiny", action="store_true", help="a dry run on tiny arrays; its times mean nothing")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.device == "cuda" and not mxp.cuda_available():
        parser.error("--device cuda: mixprec finds no GPU")

    _native.set_cpu_level(arguments.instructions)
    if arguments.device == "cuda":
        import gpu_cases

        gpu = gpu_cases.Bench(arguments.tiny, not arguments.no_cublas, arguments.every_plan)
        machine, cases, make_sampler = gpu.machine(), gpu.cases(), gpu.make_sampler
    else:
        machine, cases = cpu_cases.machine(), cpu_cases.cases(arguments.tiny)
        make_sampler = cpu_cases.time_once if arguments.tiny else cpu_cases.make_sampler
    chosen = [(name, make) for name, make in cases if arguments.only in name]
    if not chosen:
        parser.error(f"--only: no case's name holds {arguments.only!r}")

    print(", ".join(f"{key}: {value}" for key, value in machine.items()), harness.HEADING, sep="\n")
    results = []
    for name, make in chosen:
        results.append(harness.measure(name, make(), make_sampler, arguments.rounds))
        print(harness.table_row(results[-1]), flush=True)
        if arguments.json:  # After each case, so that a run cut short keeps what it has.
            arguments.json.write_text(json.dumps({"machine": machine, "results": results}, indent=1))


if __name__ == "__main__":
    main()

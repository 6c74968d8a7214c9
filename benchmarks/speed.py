"""Times hyperjax beside PyTorch and onnxruntime, in turns, so that a noisy machine slows all alike.

    python -m benchmarks.speed                  every model and layer
    python -m benchmarks.speed --headline       qphm18 and qcn
    python -m benchmarks.speed --layers         single layers, beside PyTorch's real ones
    python -m benchmarks.speed qphm18:64:3:8:train --contenders hyperjax hyperjax:block torch

A "+heap" contender has the allocator setting that train.py makes, and a "+avx2" one is held to
those instructions. onnxruntime runs our export on the CPU, in float32 inference alone.
docs/speed.md has the results.
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Sequence

from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.contender import Contender
from hyperjax.native import library

_AVX2_CONTENDERS = ["hyperjax+avx2", "torch+avx2"]
_SUMMARY = "| {} | {} | {} | {} | {} | {} | {} | {} | {} |"
_SUMMARY_HEADER = (
    "Case",
    "ms, ours / baseline",
    "× baseline",
    "To reach",
    "× fastest PyTorch",
    "× onnxruntime",
    "× baseline, +heap",
    "× eager, AVX2",
    "Peak",
)
_ROW = "{:<26}{:>9}{:>18}{:>9}{:>11}{:>7}{:>12}{:>9}"
_HEADER = ("", "ms", "range", "× eager", "× fastest", "peak", "first, s", "MB")


def matmul_peak(dtype: str, rounds: int) -> float:
    """Operations a second in a large square matrix product."""
    with tempfile.TemporaryDirectory() as cache:
        contender = Contender("hyperjax", Case("", 0, 0, 0, "matmul", dtype), cache)
        for _ in range(rounds):
            contender.take_turn()
        peak = (contender.finish()[1] or 0) / min(contender.times)
    print(f"{contender.device}, {os.cpu_count()} cores: matmul peak {peak / 1e9:,.0f} GFLOPS")
    return peak


def race(case: Case, names: Sequence[str], rounds: int, peak: float) -> str:
    """Prints a row for each contender, and returns the case's row of the summary.

    A ratio is the median of the ratios within each round.
    """
    if case.task == "train" or case.dtype != "float32":
        names = [name for name in names if name != "onnxruntime"]
    with tempfile.TemporaryDirectory() as caches:
        field = {name: Contender(name, case, f"{caches}/{i}") for i, name in enumerate(names)}
        first = {name: f"{contender.first_call:.1f}" for name, contender in field.items()}
        if "hyperjax" in field:
            warm = Contender("hyperjax", case, f"{caches}/{names.index('hyperjax')}")
            warm.finish()
            first["hyperjax"] += f" / {warm.first_call:.1f}"
        for _ in range(rounds):
            for contender in field.values():
                contender.take_turn()
        finals = {name: contender.finish() for name, contender in field.items()}

    medians = {name: statistics.median(contender.times) for name, contender in field.items()}
    torches = [name for name in names if name.startswith("torch") and "+avx2" not in name]
    fastest = min(torches, key=medians.__getitem__, default="")
    operations = finals["torch"][1] if "torch" in finals else None

    def ratio(baseline: str, name: str) -> str:
        if baseline not in field or name not in field:
            return "-"
        return f"{field[name].ratio_to(field[baseline]):.2f}"

    def share(name: str) -> str:
        return f"{operations / medians[name] / peak:.0%}" if operations else "-"

    print(f"\n{case}\n{_ROW.format(*_HEADER)}")
    for name, contender in field.items():
        spread = f"{1e3 * min(contender.times):.1f}-{1e3 * max(contender.times):.1f}"
        ratios = ratio("torch", name), ratio(fastest, name)
        cells = f"{1e3 * medians[name]:.1f}", spread, *ratios, share(name), first[name]
        print(_ROW.format(name, *cells, finals[name][0] // 2**20), flush=True)

    ours, baseline = names[0], cases.baseline(case)
    digits = 2 if medians[ours] < 0.01 else 0
    shown = [1e3 * medians[name] for name in (ours, baseline) if name in field]
    times = " / ".join(f"{time:,.{digits}f}" for time in shown)
    others = ratio(baseline, f"{ours}+heap"), ratio("torch+avx2", f"{ours}+avx2")
    goal = (field[ours].device.startswith("cpu") and cases.target(case)) or "-"
    rivals = (
        f"{ratio(fastest, ours)} {fastest.partition(':')[2]}".strip(),
        ratio("onnxruntime", ours),
    )
    return _SUMMARY.format(case, times, ratio(baseline, ours), goal, *rivals, *others, share(ours))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="MODEL:SIZE:CHANNELS:BATCH:TASKS")
    lists = {"headline": cases.HEADLINE, "models": cases.MODELS, "layers": cases.SINGLE_LAYERS}
    for flag, listed in (lists | {"all": cases.TARGETS}).items():
        parser.add_argument(f"--{flag}", dest="listed", action="store_const", const=listed)
    parser.add_argument("--contenders", nargs="+", help="by default all that suit a case")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.set_defaults(listed=cases.TARGETS)
    arguments = parser.parse_args()

    peak = matmul_peak(arguments.dtype, arguments.rounds)
    print("peak: the operations of the plain definition, as a share of that. We do fewer.")
    print("first: from making the model to its first result, with a cold / warm compilation cache.")
    rows = []
    for text in arguments.cases or arguments.listed:
        has_avx2 = text in cases.HEADLINE and library.in_use() == "avx512"
        for case in cases.parse(text, arguments.dtype):
            usual = cases.contenders(case) + (_AVX2_CONTENDERS if has_avx2 else [])
            names = arguments.contenders or usual
            rows.append(race(case, names, arguments.rounds, peak))
    print(
        "", _SUMMARY.format(*_SUMMARY_HEADER), "|---" * len(_SUMMARY_HEADER) + "|", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()

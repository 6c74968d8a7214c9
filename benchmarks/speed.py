"""Times hyperjax beside PyTorch and onnxruntime, in turns, so that a noisy machine slows all alike.

    python -m benchmarks.speed                  every model
    python -m benchmarks.speed --headline       qphm18 and qcn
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

_CONTENDERS = ["hyperjax", "hyperjax+heap", "torch", "torch:channels_last", "torch:compile"]
_CONTENDERS += ["onnxruntime"]
_AVX2_CONTENDERS = ["hyperjax+avx2", "torch+avx2"]
_SUMMARY = "| {} | {} | {} | {} | {} | {} | {} | {} | {} |"
_SUMMARY_HEADER = (
    "Case",
    "ms, ours / eager",
    "× eager",
    "To reach",
    "× fastest",
    "× onnxruntime",
    "× eager, +heap",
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
        pairs = zip(field[baseline].times, field[name].times, strict=True)
        return f"{statistics.median(theirs / ours for theirs, ours in pairs):.2f}"

    def share(name: str) -> str:
        return f"{operations / medians[name] / peak:.0%}" if operations else "-"

    print(f"\n{case}\n{_ROW.format(*_HEADER)}")
    for name, contender in field.items():
        spread = f"{1e3 * min(contender.times):.1f}-{1e3 * max(contender.times):.1f}"
        ratios = ratio("torch", name), ratio(fastest, name)
        cells = f"{1e3 * medians[name]:.1f}", spread, *ratios, share(name), first[name]
        print(_ROW.format(name, *cells, finals[name][0] // 2**20), flush=True)

    ours = names[0]
    digits = 2 if medians[ours] < 0.01 else 0
    shown = [1e3 * medians[name] for name in (ours, "torch") if name in field]
    times = " / ".join(f"{time:,.{digits}f}" for time in shown)
    others = ratio("torch", f"{ours}+heap"), ratio("torch+avx2", f"{ours}+avx2")
    goal = (field[ours].device.startswith("cpu") and cases.target(case)) or "-"
    rivals = ratio(fastest, ours), ratio("onnxruntime", ours)
    return _SUMMARY.format(case, times, ratio("torch", ours), goal, *rivals, *others, share(ours))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="MODEL:SIZE:CHANNELS:BATCH:TASKS")
    parser.add_argument("--headline", action="store_true", help="only qphm18 and qcn")
    parser.add_argument("--all", dest="headline", action="store_false", help="the default")
    parser.add_argument("--contenders", nargs="+", help=f"by default {' '.join(_CONTENDERS)}")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    peak = matmul_peak(arguments.dtype, arguments.rounds)
    print("peak: the operations of the plain definition, as a share of that. We do fewer.")
    print("first: from making the model to its first result, with a cold / warm compilation cache.")
    rows = []
    for text in arguments.cases or (cases.HEADLINE if arguments.headline else cases.TARGETS):
        has_avx2 = text in cases.HEADLINE and library.in_use() == "avx512"
        usual = _CONTENDERS + (_AVX2_CONTENDERS if has_avx2 else [])
        for case in cases.parse(text, arguments.dtype):
            names = arguments.contenders or cases.LAYERS.get(case.model, usual)
            rows.append(race(case, names, arguments.rounds, peak))
    print(
        "", _SUMMARY.format(*_SUMMARY_HEADER), "|---" * len(_SUMMARY_HEADER) + "|", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()

"""Checks hyperjax on this machine's GPU within ten minutes, and writes a page about it.

python -m benchmarks.gpu_check
python -m benchmarks.gpu_check --rehearse      on the CPU, with a smaller benchmark
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[1]
_SECONDS_IN_ALL = 590
_PROBE = """
import jax
from hyperjax.cli import main
devices = jax.devices()
print(f"{len(devices)} × {devices[0].device_kind}", devices[0].client.platform_version, sep="; ")
print(f"Platform: {devices[0].platform}")
main(["--version"])
"""
_CONTENDERS = ["--contenders", "hyperjax:tuned", "hyperjax", "torch", "--rounds=3"]
_LINES_OF_AN_ERROR = 15


class Outcome(NamedTuple):
    title: str
    verdict: str
    output: str


def run(title: str, arguments: list[str], environment: dict[str, str], deadline: float) -> Outcome:
    """One check, in a process of its own, so that a crash or a hang spoils no other."""
    print(f"{title} ...", end=" ", flush=True)
    start, pipe = time.monotonic(), subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=_ROOT,
        env=environment,
        stdout=pipe,
        stderr=pipe,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=max(0, deadline - start))
            verdict = "passed" if process.returncode == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # With any contenders that it started.
        if verdict == "OUT OF TIME":
            output, errors = process.communicate()
    lines = errors.splitlines()
    is_passed = verdict == "passed"
    kept = (
        [s for s in lines if s.startswith("Tuned ")] if is_passed else lines[-_LINES_OF_AN_ERROR:]
    )
    print(f"{verdict}, {time.monotonic() - start:.0f} s")
    return Outcome(title, verdict, "\n".join([output.strip(), *kept]).strip())


def page(outcomes: list[Outcome], is_rehearsal: bool) -> str:
    heading = "# hyperjax on a CPU, as a rehearsal" if is_rehearsal else "# hyperjax on a GPU"
    sections = [f"## {o.title}: {o.verdict}\n\n````text\n{o.output}\n````" for o in outcomes]
    return "\n\n".join([heading, *sections]) + "\n"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    parser.add_argument("--output", type=Path, default=Path("build/gpu-check.md"))
    arguments = parser.parse_args(argv)
    deadline = time.monotonic() + _SECONDS_IN_ALL
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    if arguments.rehearse:
        environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}

    outcomes = [run("The machine", ["-c", _PROBE], environment, deadline)]
    if not arguments.rehearse and "Platform: gpu" not in outcomes[0].output:
        print(outcomes[0].output)
        print('JAX sees no GPU. If there is one, install ".[cuda12]" or ".[cuda13]".')
        print("To try this on the CPU: make gpu-check ARGS=--rehearse")
        return 1

    cases = ["qcn:28:1:128:train,infer", "qphm18:32:3:100:train"]
    if arguments.rehearse:
        cases = ["qcn:28:1:32:train"]
    with tempfile.TemporaryDirectory() as workdir:
        checks = {
            "Values and gradients against float64": ["-m", "benchmarks.errors", "--check"],
            "The quickstart": [
                "train.py",
                "--config=configs/quickstart.py",
                f"--workdir={workdir}",
            ],
            "Speed, with autotuning": ["-m", "benchmarks.speed", *cases, *_CONTENDERS],
        }
        outcomes += [
            run(title, command, environment, deadline) for title, command in checks.items()
        ]
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(page(outcomes, arguments.rehearse), "utf-8")
    print(f"The page to paste into a report is {arguments.output}.")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())

"""One implementation of a case, in its own process, so that memory and start-up are its own."""

import importlib
import json
import logging
import math
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

_WORKLOADS = {
    "hyperjax": "benchmarks.jax_workloads",
    "torch": "benchmarks.torch_workloads",
    "onnxruntime": "benchmarks.onnx_workloads",
}
# Holds every library in either framework to AVX2.
_AVX2 = {
    "HYPERJAX_KERNELS": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def torch_python() -> str:
    """The Python that has PyTorch: ``TORCH_PYTHON``, which make sets, or else this one."""
    named = os.environ.get("TORCH_PYTHON", "")
    return named if Path(named).is_file() else sys.executable


class Contender:
    """``name`` is ``FRAMEWORK[:VARIANT][+heap][+avx2]``, as `benchmarks.speed` describes.

    Attributes:
        first_call: Seconds from making the model to the end of its first call, imports aside.
        times: Seconds a call, in each turn.
    """

    def __init__(self, name: str, case: Case, cache: str) -> None:
        self.name = name
        environment = {"TORCHINDUCTOR_CACHE_DIR": cache, **os.environ, "XDG_CACHE_HOME": cache}
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The contenders share the GPU.
        if "+avx2" in name:
            environment |= _AVX2
        root = Path(__file__).parents[1]
        if name == "onnxruntime":  # Its own process should never load JAX.
            export = [sys.executable, "-m", _WORKLOADS[name], json.dumps(case)]
            subprocess.run(export, cwd=root, env=environment, check=True)
        python = torch_python() if name.startswith("torch") else sys.executable
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.contender", name],
            cwd=root,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.start(case)

    def start(self, case: Case) -> None:
        """Drops any earlier case, and makes the first call of this one."""
        self.times: list[float] = []
        self.first_call, self.device = self._ask(case)

    def take_turn(self, seconds: float = 0.4) -> None:
        self.times.append(self._ask(seconds))

    def ratio_to(self, baseline: "Contender") -> float:
        """The median, over the rounds, of how many times as fast this was."""
        pairs = zip(baseline.times, self.times, strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)

    def finish(self) -> tuple[int, int | None]:
        """Ends the process. Returns its peak bytes, and the operations in a call if counted."""
        answer = self._ask(None)
        self._process.wait()
        return answer

    def _ask(self, request: Case | float | None) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        raise SystemExit(f"The contender {self.name} failed; its error is above.")


def _serve(name: str) -> None:
    # Libraries may print too, so only the answers go where the parent reads.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def send(answer: Any) -> None:
        print(json.dumps(answer), file=answers, flush=True)

    framework, _, variant = name.partition("+")[0].partition(":")
    if "+heap" in name:
        importlib.import_module("hyperjax.cli.process").keep_freed_memory()
    if framework == "hyperjax":
        logging.basicConfig(format="%(message)s")
        logging.getLogger("hyperjax").setLevel(logging.INFO)  # The tuner's choices.
        importlib.import_module("hyperjax.cli.process").cache_compilations()
    module = importlib.import_module(_WORKLOADS[framework])

    def seconds_a_call(calls: int) -> float:
        start = time.perf_counter()
        workload.run(calls)
        return (time.perf_counter() - start) / calls

    while (request := json.loads(input())) is not None:
        if isinstance(request, list):
            start = time.perf_counter()
            workload = module.workload(Case(*request), variant)
            workload.run(1)
            send((time.perf_counter() - start, workload.device))
        else:
            # While this one waits, others take the caches, and a virtual machine its freed pages.
            send(seconds_a_call(math.ceil(request / seconds_a_call(1))))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = workload.device_peak() or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    send((peak, workload.operations() if workload.operations else None))


if __name__ == "__main__":
    _serve(sys.argv[1])

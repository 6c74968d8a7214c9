"""onnxruntime's side of the benchmark. Run as a program, this exports the file for a case."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.cases import Case, Workload

_CLASSES = 10


def workload(case: Case, variant: str) -> Workload:
    """With its defaults, it expands the kernels and folds batch norm as it loads the file."""
    session = onnxruntime.InferenceSession(_file(), providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: _images(case)}

    def run(calls: int) -> None:
        for _ in range(calls):
            session.run(None, inputs)

    return Workload(run, f"cpu, onnxruntime {onnxruntime.__version__}", lambda: None)


def _export(case: Case) -> None:
    import jax

    import hyperjax as hj
    from hyperjax.weights import export, onnx_files

    model, trial = hj.models.create(case.name, _CLASSES, **case.options), _images(case)[:2]
    variables = jax.jit(model.init)(jax.random.key(0), trial)
    task = hj.tasks.Classification().fitted(list(map(str, range(_CLASSES))))
    scores = export.scores_function(model, variables, task.apply_scores)
    content = onnx_files.to_bytes(scores, [trial], {})
    _file().parent.mkdir(parents=True, exist_ok=True)
    _file().write_bytes(content)


def _images(case: Case) -> np.ndarray:
    shape = (case.batch, case.size, case.size, case.channels)
    return np.random.default_rng(0).random(shape, np.float32)


def _file() -> Path:
    """In the folder that each contender is given."""
    return Path(os.environ["XDG_CACHE_HOME"], "model.onnx")


if __name__ == "__main__":
    _export(Case(*json.loads(sys.argv[1])))

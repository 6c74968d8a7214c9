"""A tiny run that has all that must resume: shuffling, augmentation, batch norm and momentum."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from hyperjax.training.checkpoints import Checkpoints
from tests.data.formats import as_arrays, two_splits

TRAIN_PY = Path(__file__).parents[2] / "train.py"
CONFIG = "qphm_cifar10"
# 45 training images make 5 steps an epoch. Neither 10, the last 5, nor 23 divides among 4 devices.
EPOCH_STEPS = 5
TINY = {
    "epochs": 4,
    "batch_size": 10,
    "model.width": 4,
    "model.blocks": (1,),
    "data.pad_crop": 1,
    "data.validation_fraction": 0.25,
}
SMALLEST = {"model": {"name": "resnet18", "width": 2, "blocks": (1,)}, "epochs": 1}
RECORDS = ("examples.npz", "seen.npz")
NETS = Path(__file__).with_name("nets.py")
NET = f"{NETS}:Net"
OWN = {"model.name": NET, "model.width": None, "model.blocks": None, "mixup": 0.4, "ema": 0.5}
OWN |= {"optimiser.name": "adamw", "data.pad_crop": 0, "data.flip": 0}


def arrays():
    return as_arrays(two_splits((8, 8, 3), classes=3, train=60, test=23))


def flags(source, workdir, **changes):
    overrides = TINY | {"data.source": source} | changes
    given = [f"--config.{key}={value}" for key, value in overrides.items()]
    return [f"--config={CONFIG}", f"--workdir={workdir}", *given]


def own_flags(source, workdir, **changes):
    """The same run with a user's model, which has dropout, and AdamW, mixup and an average."""
    return flags(source, workdir, **OWN | changes)


def start(arguments, **options):
    command = [sys.executable, TRAIN_PY, *arguments]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)


def metrics(workdir):
    """The lines of metrics.jsonl, without what the clock decides."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in e.items() if k not in ("time", "images_per_second")} for e in lines]


def saved_steps(workdir):
    return Checkpoints(workdir / "checkpoints").steps()


def last_state(workdir):
    return Checkpoints(workdir / "checkpoints").latest().arrays


def assert_same_run(workdir, expected):
    assert metrics(workdir) == metrics(expected)
    jax.tree.map(np.testing.assert_array_equal, last_state(workdir), last_state(expected))


def forget_examples(workdir):
    for name in RECORDS:
        (workdir / name).unlink()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

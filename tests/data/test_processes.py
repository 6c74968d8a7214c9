"""Decoding in processes: the same pixels as in threads, and no process left behind."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from hyperjax.data import Options, loader, open_dataset
from tests.data.formats import examples, write_folder
from tests.data.refusals import refused

pytestmark = pytest.mark.slow
CROPS = {"resized_crop": True, "image_size": 8, "validation_fraction": 0, "workers": 2}
ROWS = np.arange(40).reshape(1, 40)


def use_processes(monkeypatch):
    """For any number of files. Nothing can then be decoded in this process."""
    monkeypatch.setattr(loader, "_MOST_THREADS", 1)
    monkeypatch.setattr(loader, "_MOST_FILES_FOR_THREADS", 0)
    monkeypatch.setattr(Image, "open", None)


def workers_of(split):
    return list(map(psutil.Process, split._pool._processes))


def assert_gone(processes):
    _, left = psutil.wait_procs(processes, timeout=60)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "images", *examples(60, (80, 90, 3)), suffix=".jpg")


def test_processes_give_the_pixels_and_errors_of_threads(folder, monkeypatch):
    split = open_dataset(folder, Options(**CROPS, stream=True)).train
    expected = {seed: next(split.batches(ROWS, seed)) for seed in (None, 1, 2**40)}
    with monkeypatch.context() as patch:
        use_processes(patch)
        for seed, batch in expected.items():
            np.testing.assert_array_equal(next(split.batches(ROWS, seed)), batch, strict=True)
    Path(split.name(45)).write_bytes(b"")
    with refused(split.name(45), "damaged"):
        list(split.batches([[44, 45]]))
    copy = pickle.loads(pickle.dumps(split))
    np.testing.assert_array_equal(next(copy.batches(ROWS, 1)), expected[1])

    workers = workers_of(split)
    assert len(workers) == 2
    workers[0].kill()
    with refused("was killed", "--config.data.workers"):
        list(split.batches(np.zeros((1000, 40), int), 1))
    assert_gone(workers)


def test_a_whole_pass_is_made_in_processes(folder, monkeypatch):
    monkeypatch.setenv("HYPERJAX_CACHE_GIB", "0")
    options = Options(test_source=folder, workers=2, validation_fraction=0)
    expected = open_dataset(folder, options)
    use_processes(monkeypatch)
    np.testing.assert_array_equal(expected.train._load(), expected.train.images)


def test_processes_end_with_their_split(folder, monkeypatch):
    split = open_dataset(folder, Options(**CROPS, stream=True)).train
    use_processes(monkeypatch)
    batches = split.batches(np.zeros((100, 40), int), seed=0)
    next(batches)
    workers = workers_of(split)
    del split, batches
    assert_gone(workers)


def test_a_script_with_no_guard_runs_once_survives_ctrl_c_and_leaves_no_orphans(folder, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import os, signal, jax, PIL.Image
from hyperjax import data
print("started", flush=True)
jax.devices()
split = data.open_dataset({str(folder)!r}, data.Options(**{CROPS}, stream=True)).train
before = next(split.batches([[0, 1]], 5))
data.loader._MOST_THREADS = data.loader._MOST_FILES_FOR_THREADS = 1
PIL.Image.open = None
next(split.batches([[0, 1]], 5))
started = set()
while len(started) < 2:
    started |= {{f.result() for f in [split._pool.submit(os.getpid) for _ in range(20)]}}
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)  # As a terminal sends it.
print((next(split.batches([[0, 1]], 5)) == before).all(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    root = str(Path(loader.__file__).parents[2])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([root, os.environ["PYTHONPATH"]])}
    # The workers share its output, so this returns only once they have ended too.
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, process_group=0, env=environment
    )
    assert result.returncode == -signal.SIGKILL
    assert "Traceback" not in result.stderr
    assert result.stdout.split() == ["started", "True"]


def test_the_package_imports_without_modules_that_only_unix_has():
    program = """
import sys, jax, flax.linen
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "grp", "termios"]))
import hyperjax.data, hyperjax.caches
"""
    subprocess.run([sys.executable, "-c", program], check=True)

"""Odd paths, damage and failed writes lose no work."""

import errno
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import hyperjax as hj
from hyperjax import files
from hyperjax.training import checkpoints, devices
from hyperjax.training.checkpoints import Checkpoint, Checkpoints
from hyperjax.training.workdir import WorkFolder
from tests.data.refusals import refused
from tests.results.commands import assert_refused, command
from tests.training import runs
from tests.training.runs import assert_same_run, contents

STORED = Path(__file__).parent / "stored" / "version1"
ODD_NAMES = [
    "seeds[0]",
    "a*?{b}%41#",
    "a\\b",
    "a.__lock",
    "猫\n",
    os.fsdecode(b"caf\xe9"),
    "n" * 255,
]


def saved(folder, accuracies):
    """Checkpoints whose weights are their step."""
    store, history = Checkpoints(folder), []
    for step, accuracy in enumerate(accuracies, 1):
        history.append({"step": step, "validation_accuracy": accuracy})
        store.save(Checkpoint(step, {"weights": np.full(3, step)}, list(history)))
    return store


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("name", ODD_NAMES, ids=range(len(ODD_NAMES)))
def test_checkpoints_and_files_are_written_and_read_at_any_path(tmp_path, name):
    assert saved(tmp_path / name / "run", [0.5]).latest().arrays["weights"].tolist() == [1, 1, 1]
    assert hj.load(shutil.copytree(STORED, tmp_path / name / "old")).step == 24
    files.write_files({tmp_path / name / name: b"content"})
    assert (tmp_path / name / name).read_bytes() == b"content"


def test_a_renamed_run_resumes(unfinished, unbroken, source, tmp_path_factory):
    workdir = shutil.copytree(unfinished, tmp_path_factory.mktemp("renamed") / "run [1]")
    outcome = command("train", *runs.flags(source, workdir))
    assert (outcome.status, "damaged" in outcome.err) == (0, False)
    assert_same_run(workdir, unbroken)


def test_a_checkpoint_that_does_not_read_back_displaces_none(tmp_path, monkeypatch):
    store, save = saved(tmp_path, [0.1, 0.2]), checkpoints._save_arrays
    before = contents(tmp_path)

    def save_badly(path, tree):
        checksum = save(path, tree)
        (path / "manifest.ocdbt").unlink()
        return checksum

    monkeypatch.setattr(checkpoints, "_save_arrays", save_badly)
    with refused("Cannot save", "earlier ones are whole"):
        store.save(Checkpoint(3, {"weights": np.zeros(3)}, [{"step": 3}]))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "error",
    [
        PermissionError(errno.EACCES, "Permission denied"),
        OSError(errno.ESTALE, "Stale file handle"),
        ValueError("RESOURCE_EXHAUSTED: Too many open files"),
        TypeError("an argument that this version lacks"),
        MemoryError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_another_failure_is_not_taken_for_damage(unfinished, source, monkeypatch, error):
    before = contents(unfinished)
    monkeypatch.setattr(checkpoints, "_restore_arrays", failing(error))
    outcome = command("train", *runs.flags(source, unfinished))
    assert_refused(outcome, str(error) or "Out of memory")
    assert "damaged" not in outcome.err
    assert contents(unfinished) == before


@pytest.mark.parametrize(
    "pattern", ["progress.json", "state/_METADATA", "state/manifest*", "**/d/*"]
)
@pytest.mark.parametrize("harm", ["deleted", "emptied", "halved"])
def test_damage_gets_one_warning_and_no_traceback(tmp_path, capfd, caplog, pattern, harm):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in list((tmp_path / "checkpoints" / "24").glob(pattern)):
        content = path.read_bytes()
        path.unlink()
        if harm != "deleted":
            path.write_bytes(content[: len(content) // 2 if harm == "halved" else 0])
    assert hj.load(tmp_path).step == 20
    assert ["24 is damaged" in message for message in caplog.messages] == [True]
    assert capfd.readouterr().err == ""


def test_a_follower_takes_the_leaders_checkpoint_or_stops(tmp_path, monkeypatch):
    store, votes = saved(tmp_path, [0.1, 0.2]), []

    def largest(value):
        """The leader votes that it is well, for step 1, and that it is well."""
        votes.append(value)
        return [max(value, (-1, 1, -1)[(len(votes) - 1) % 3])]

    monkeypatch.setattr(jax, "process_index", lambda: 1)
    monkeypatch.setattr(devices, "largest", largest)
    assert store.agreed(store.latest).step == 1
    (tmp_path / "1" / "progress.json").unlink()
    with refused("process 0 can"):
        store.agreed(store.latest)
    assert votes[-1] == 1  # The leader hears of it.


@pytest.mark.parametrize("log", [None, b"", b'{"step": 1, "valid', b"\0" * 9, b"\xff\n[]\n{}\n"])
def test_the_history_is_the_checkpoints_whatever_the_log_holds(tmp_path, log):
    store = saved(tmp_path / "checkpoints", [0.9, 0.5])
    if log is not None:
        (tmp_path / "metrics.jsonl").write_bytes(log)
    assert store.best(WorkFolder(tmp_path).read_history()).step == 1


def test_a_torn_log_and_a_torn_result_block_nothing(tmp_path, train, unbroken):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    for name in ("metrics.jsonl", "result.json"):
        os.truncate(tmp_path / name, 50)
    assert hj.load(tmp_path).history == hj.load(unbroken).history
    assert train() == 0
    assert_same_run(tmp_path, unbroken)
    assert hj.load(tmp_path).result == hj.load(unbroken).result


def test_tensorboard_can_keep_its_file_open(tmp_path):
    history, path = hj.load(STORED).history, tmp_path / "events.out.tfevents.hyperjax"
    with WorkFolder(tmp_path).logging_epochs(history[:1], {}), path.open("rb") as reader:
        first = reader.read()
        with WorkFolder(tmp_path).logging_epochs(history, {}):
            assert first + reader.read() == (STORED / path.name).read_bytes()


@pytest.mark.parametrize(("name", "writes"), [("export", 1), ("report", 0)])
def test_a_full_disk_spares_the_earlier_output(unbroken, tmp_path, monkeypatch, name, writes):
    output = tmp_path / "file"
    output.write_text("earlier")
    syncs = iter([os.fsync] * writes + [failing(OSError(errno.ENOSPC, "No space left on device"))])
    monkeypatch.setattr(os, "fsync", lambda file: next(syncs)(file))
    outcome = command(name, f"--workdir={unbroken}", f"--output={output}")
    assert_refused(outcome, str(output), "No space left")
    assert contents(output.parent) == {output: b"earlier"}


def test_a_link_and_its_files_permissions_outlast_a_write(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    files.write_json(tmp_path / "link", [1])
    assert json.loads((tmp_path / "file").read_text()) == [1]
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600

import errno
import json
import random
import shutil
import signal
import time

import numpy as np
import pytest

import hyperjax as hj
from hyperjax.cli import main
from hyperjax.testing import assert_close
from hyperjax.training import checkpoints, devices, loop
from hyperjax.training.checkpoints import Checkpoint, Checkpoints
from hyperjax.training.workdir import WorkFolder
from tests.training import runs
from tests.training.runs import EPOCH_STEPS, assert_same_run, contents, saved_steps

pytestmark = pytest.mark.slow


def signal_at_step(monkeypatch, number, step):
    """Sends this process a signal as that call to the device gets its batches."""
    batches, count = devices.Feeder.batches, iter(range(1, 1000))

    def signalling(self, rows, seed=None):
        for raw in batches(self, rows, seed):
            if seed is not None and next(count) == step:
                signal.raise_signal(number)
            yield raw

    monkeypatch.setattr(devices.Feeder, "batches", signalling)


@pytest.fixture
def stopped(train, tmp_path, monkeypatch):
    """``tmp_path``, after Ctrl-C in the middle of the second epoch."""
    signal_at_step(monkeypatch, signal.SIGINT, 7)
    assert train() == 130
    return tmp_path


def test_ctrl_c_saves_and_the_same_command_resumes_exactly(stopped, train, unbroken, capsys):
    assert saved_steps(stopped) == [5, 7]
    assert (hj.load(stopped).result, len(runs.metrics(stopped))) == (None, 1)
    assert train() == 0
    assert "Resuming from step 7" in capsys.readouterr().err
    assert_same_run(stopped, unbroken)


def test_sigterm_in_the_last_step_leaves_only_the_scoring(train, tmp_path, unbroken, monkeypatch):
    signal_at_step(monkeypatch, signal.SIGTERM, 4 * EPOCH_STEPS)
    with pytest.raises(SystemExit, match="143"):
        train()
    assert train() == 0
    assert_same_run(tmp_path, unbroken)
    assert hj.load(tmp_path).result["loss"] == hj.load(unbroken).result["loss"]


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(source, tmp_path, unbroken):
    rng, flags = random.Random(0), runs.flags(source, tmp_path, checkpoint_seconds=0)
    for step in sorted(rng.sample(range(2, 14), 3)):
        with runs.start(flags) as process:
            while max(saved_steps(tmp_path), default=0) < step:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03))  # A save follows every step, so this is within one.
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert main(["train", *flags]) == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("damage", ["cut off", "other numbers"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    stopped, train, unbroken, capsys, damage
):
    newest = stopped / "checkpoints" / "7"
    if damage == "cut off":
        for path, data in contents(newest / "state").items():
            path.write_bytes(data[: len(data) // 2])
    else:
        shutil.rmtree(newest / "state")
        shutil.copytree(stopped / "checkpoints" / "5" / "state", newest / "state")
    assert train() == 0
    messages = capsys.readouterr().err
    assert "7 is damaged" in messages
    assert "Resuming from step 5" in messages
    assert_same_run(stopped, unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_whole(stopped, train, unbroken, capsys):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(stopped / "checkpoints")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "write_json", no_room)
        assert train() == 1
    assert "No space left on device" in capsys.readouterr().err
    assert contents(stopped / "checkpoints") == before
    assert train() == 0
    assert_same_run(stopped, unbroken)


def test_a_loss_that_is_not_finite_stops_the_run(train, tmp_path, capsys):
    assert train(checkpoint_seconds=0, **{"optimiser.learning_rate": 1e30}) == 1
    assert "--config.optimiser.learning_rate" in capsys.readouterr().err
    assert np.isfinite(runs.last_state(tmp_path)["variables"]["params"]["head"]["kernel"]).all()


def test_a_changed_config_changed_data_and_a_second_process_are_refused(
    stopped, train, source, capsys
):
    before = contents(stopped)
    assert train(seed=1, **{"data.flip": 0.25}) == 1
    assert "data.flip was 0.5, now 0.25; seed was 0, now 1" in capsys.readouterr().err

    with WorkFolder(stopped).lock():
        assert train() == 1
    assert "Another process is training" in capsys.readouterr().err

    original, arrays = source.read_bytes(), runs.arrays()
    try:
        np.savez(source, **arrays | {"x_train": arrays["x_train"] // 2})
        assert train() == 1
    finally:
        source.write_bytes(original)
    assert "training data has changed" in capsys.readouterr().err
    assert contents(stopped) == before


def test_a_finished_run_is_not_overwritten(train, tmp_path, unbroken, capsys):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    assert train() == 0
    assert "already finished" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_latest_two_and_the_best_are_kept(tmp_path):
    store, history = Checkpoints(tmp_path), []
    for step, accuracy in enumerate([0.2, 0.9, 0.5, 0.6, 0.7], 1):
        history.append({"step": step, "validation_accuracy": accuracy})
        store.save(Checkpoint(step, {"weights": np.full(3, step)}, list(history)))
    assert store.steps() == [2, 4, 5]
    assert store.best(history).arrays["weights"].tolist() == [2, 2, 2]


def test_a_newer_format_is_refused(train, tmp_path, unbroken, capsys):
    run = json.loads((unbroken / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(run | {"format_version": 99, "config": None}))
    assert (train(), main(["eval", f"--workdir={tmp_path}"])) == (1, 1)
    assert capsys.readouterr().err.count("format version 99") == 2


def test_seven_steps_a_call_give_the_losses_of_one_and_resume_exactly(
    source, tmp_path, capsys, monkeypatch
):
    chosen = loop.steps_per_call
    monkeypatch.setattr(loop, "steps_per_call", lambda *given: chosen(*given[:-1], "gpu"))

    def train(name, steps):
        small = {
            "epochs": 2,
            "batch_size": 3,
            "mixup": 0,
            "ema": 0,
            "optimiser.name": "sgd",
            "steps_per_call": steps,
        }
        return main(["train", *runs.own_flags(source, tmp_path / name, **small)])

    assert (train("ones", 1), train("sevens", 7)) == (0, 0)  # An epoch is 7 + 7 + 1 steps.
    assert_close(runs.metrics(tmp_path / "sevens"), runs.metrics(tmp_path / "ones"))
    with pytest.MonkeyPatch.context() as patch:
        signal_at_step(patch, signal.SIGINT, 4)
        assert train("stopped", 7) == 130
    assert saved_steps(tmp_path / "stopped") == [15, 22]
    shutil.copytree(tmp_path / "stopped", tmp_path / "changed")
    assert (train("stopped", 7), train("changed", 1)) == (0, 0)
    assert capsys.readouterr().err.count("Resuming from step 22") == 2
    assert_same_run(tmp_path / "stopped", tmp_path / "sevens")
    assert_close(runs.metrics(tmp_path / "changed"), runs.metrics(tmp_path / "ones"))


@pytest.mark.parametrize("best", [2, 4])
def test_an_accelerator_saves_few_epochs_but_always_the_best(best, train, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "seconds_between_epoch_saves", lambda *_: 600)
    monkeypatch.setattr(checkpoints, "validation_score", lambda epoch: epoch["epoch"] == best)
    saved, save = [], Checkpoints.save
    monkeypatch.setattr(Checkpoints, "save", lambda *given: (save(*given), saved.append(given[1])))
    assert train() == 0
    assert [c.step for c in saved] == sorted({best * EPOCH_STEPS, 4 * EPOCH_STEPS})
    assert [int(c.arrays["step"]) for c in saved] == [c.step for c in saved]
    assert [epoch["epoch"] for epoch in runs.metrics(tmp_path)] == [1, 2, 3, 4]
    assert hj.load(tmp_path).result["epoch"] == best

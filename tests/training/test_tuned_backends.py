"""A run keeps the backends that autotuning chose for it."""

import json
import shutil
import threading
import types

import jax
import pytest

import hyperjax as hj
from hyperjax.backends import autotuning
from hyperjax.errors import UserError
from hyperjax.files import write_json
from hyperjax.training import devices
from hyperjax.training.workdir import WorkFolder, following
from tests.training import runs


def test_a_resumed_run_and_its_model_hold_to_the_record(
    train, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(autotuning, "_cached", lambda contest, device: "matmul")
    changes = {"model.method": "tuned", "epochs": 2}
    assert train(**changes) == 0
    choices = json.loads((tmp_path / "tuned.json").read_text())
    assert list(choices["cpu"].values()) == ["matmul"]  # At this width, the layers are alike.
    unbroken = shutil.copytree(tmp_path, tmp_path_factory.mktemp("tuned") / "run")

    monkeypatch.setattr(autotuning, "_cached", lambda contest, device: pytest.fail("timed again"))
    shutil.rmtree(tmp_path / "checkpoints" / str(2 * runs.EPOCH_STEPS))
    (tmp_path / "result.json").unlink()
    assert train(**changes) == 0
    runs.assert_same_run(tmp_path, unbroken)
    assert hj.load(tmp_path).scores(runs.arrays()["x_test"][:1]).shape == (1, 3)


def test_other_processes_wait_for_the_first_and_time_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "is_leader", lambda: False)
    leader = threading.Timer(0.05, write_json, (tmp_path / "tuned.json", {"a layer": "winograd"}))
    leader.start()
    with WorkFolder(tmp_path).recording_tuned():
        assert autotuning._decide.get()("a layer", pytest.fail) == "winograd"


@pytest.mark.parametrize("stored", [{"cpu": {"a layer": "winograd"}}, {"a layer": "winograd"}])
def test_a_choice_holds_for_the_device_that_made_it(stored, tmp_path, monkeypatch):
    def followed():
        with following(WorkFolder(tmp_path).read_tuned()):
            return autotuning._decide.get()("a layer", pytest.fail)

    write_json(tmp_path / "tuned.json", stored)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: [types.SimpleNamespace(device_kind="a card")])
        assert followed() == "auto"
        with WorkFolder(tmp_path).recording_tuned():
            assert autotuning._decide.get()("a layer", lambda: "factored_conv") == "factored_conv"
        assert followed() == "factored_conv"
    assert followed() == "winograd"


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / "tuned.json").write_text('{"a layer": "wino')
    with pytest.raises(UserError, match=r"tuned\.json is damaged"):
        WorkFolder(tmp_path).read_tuned()

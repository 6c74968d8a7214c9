"""Schedules, optimisers and settings, against the papers' words."""

import json
import runpy
from pathlib import Path

import numpy as np
import optax
import pytest

from hyperjax.training.config import packaged_configs, parse_value, resolve
from hyperjax.training.optimisation import make_optimiser, make_schedule
from tests.data.refusals import refused

ROOT = Path(__file__).parents[2]


def test_the_resnets_warm_up_for_ten_epochs_then_follow_a_cosine():
    rate = make_schedule(resolve("qphm_cifar10"), total_steps=120 * 50)
    found = [float(rate(step)) for step in (249, 499, 65 * 50, 120 * 50)]
    assert found == pytest.approx([0.05, 0.1, 0.05, 0], abs=1e-7)


@pytest.mark.parametrize(("epochs", "stairs"), [(50, 1), (5, 10)])
def test_qcns_rate_falls_by_four_percent_fifty_times_however_long_the_run(epochs, stairs):
    rate = make_schedule(resolve("qcn_svhn"), total_steps=epochs * 570)
    found = [float(rate(epoch * 570)) for epoch in range(epochs)]
    assert found == pytest.approx(1e-4 * 0.96 ** (stairs * np.arange(epochs)), 1e-5)


def test_sgd_has_nesterov_momentum_and_adds_the_decay_to_the_gradient():
    constant = {"schedule.name": "staircase", "schedule.decay": 1, "schedule.warmup_fraction": 0}
    optimiser = make_optimiser(resolve("vphm_cifar10", constant), total_steps=3)
    ours = theirs = np.float32(1000)
    state, velocity = optimiser.init(ours), 0
    for gradient in np.float32([0.5, -2, 1]):
        update, state = optimiser.update(gradient, state, ours)
        ours = optax.apply_updates(ours, update)
        velocity = 0.9 * velocity + gradient + 1e-4 * theirs
        theirs = theirs - 0.1 * (gradient + 1e-4 * theirs + 0.9 * velocity)
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("name", packaged_configs())
def test_every_packaged_config_is_found_by_name_and_survives_storage(name):
    resolved = resolve(name)
    written = runpy.run_path(str(ROOT / "configs" / f"{name}.py"))["get_config"]()
    for key in ("seed", "epochs", "batch_size", "model.name", "data.source"):
        assert resolved.flat()[key] == written[key]
    assert resolve(json.loads(json.dumps(resolved.to_dict()))) == resolved


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("data.source", "2024", "2024"),
        ("model.blocks", "(1,2)", (1, 2)),
        ("model.remat", "true", True),
        ("model.conv", "octonion", "octonion"),
        ("data.exclude_classes", "B,del", ["B", "del"]),
    ],
)
def test_a_flag_is_read_as_its_key_needs(key, text, value):
    assert parse_value(key, text) == value


def test_a_fault_in_a_config_file_is_named_with_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return recipes.base()\n")
    with refused("mine.py, line 2", "NameError"):
        resolve(tmp_path / "mine.py")
    with refused("'qcn_svnh'", "'qcn_svhn'"):
        resolve("qcn_svnh")


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("epoch", "epochs"),
        ("batchSize", "batch_size"),
        ("learning_rate", "optimiser.learning_rate"),
        ("optimizer.name", "optimiser.name"),
        ("model.image_size", "data.image_size"),
        ("pretrained", None),
        ("model.pretrained", None),
        ("data.shuffle", None),
        ("gpus", None),
    ],
)
def test_only_a_slip_gets_a_suggestion(key, meant):
    with refused(f"Did you mean {meant!r}?" if meant else "The manual lists the keys"):
        resolve({key: 1})


def test_a_name_like_no_other_gets_the_list():
    with refused("The models are", "qcn_plus"):
        resolve({"model.name": "vit"})
    with refused("The packaged are", "quickstart"):
        resolve("mine.py")


def test_a_short_trial_of_the_resnets_recipe_warms_up_no_faster_than_in_200_steps():
    rate = make_schedule(resolve("qphm_cifar10"), total_steps=36)
    found = [float(rate(step)) for step in (0, 19, 36)]
    assert found == pytest.approx([0.1 / 200, 0.01, 0], abs=1e-7)

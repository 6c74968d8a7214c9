"""Mixing, weights, averages, optimisers and early stopping, against their definitions."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats

import hyperjax as hj
from hyperjax import data
from hyperjax.tasks import Classification
from hyperjax.tasks.base import Recipe
from hyperjax.testing import assert_close
from hyperjax.training import loop, steps
from hyperjax.training.checkpoints import best_step
from hyperjax.training.config import resolve
from hyperjax.training.evaluation import Evaluation
from hyperjax.training.optimisation import make_optimiser, make_schedule
from tests.data.refusals import refused
from tests.results.commands import command
from tests.training import nets, runs


def mixed(shape, count=600, padding=0, **keys):
    """Example i is of class i % 3, and all its values are that number."""
    labels, mask = np.arange(count + padding) % 3, np.arange(count + padding) < count
    inputs = np.ones((len(labels), *shape), np.float32).T * labels.astype(np.float32)
    random = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(0)))
    task = Classification().fitted("abc", recipe=Recipe(**keys))
    mix = jax.jit(lambda x: task.training_examples(random(np.arange(len(x))), x, labels, mask))
    return labels[:count], *(x[:count] if x.ndim else x for x in jax.device_get(mix(inputs.T)))


def test_mixup_draws_from_beta_and_padding_changes_nothing():
    labels, inputs, targets, _ = mixed((2, 1), mixup=0.8)
    assert_close(inputs[:, 0, 0], targets @ np.arange(3.0))
    beta, shares = scipy.stats.beta(0.8, 0.8), targets[np.arange(600), labels]
    assert scipy.stats.kstest(shares, lambda x: 2 * beta.cdf(x) - 1).pvalue > 0.01
    few, padded = (mixed((2, 1), 5, padding, mixup=0.8)[1] for padding in (0, 3))
    np.testing.assert_array_equal(few, padded)


@pytest.mark.parametrize("shape", [(20, 2), (9, 12, 1)], ids=["series", "image"])
def test_cutmix_pastes_a_box_and_the_target_is_its_area(shape):
    labels, inputs, targets, _ = mixed(shape, 60, cutmix=1.0)
    for label, example, target in zip(labels, inputs, targets, strict=True):
        assert_close(target, np.array([np.mean(example == value) for value in range(3)]))
        if len(pasted := np.argwhere(example != label)):
            assert len(pasted) == np.prod(np.ptp(pasted, 0) + 1)
    assert 0.15 < 1 - targets[np.arange(60), labels].mean() < 0.35  # min(λ, 1 − λ) averages 1/4.


def test_both_mixes_take_turns_and_each_class_keeps_its_weight():
    _, inputs, targets, weights = mixed(
        (8, 8, 1), 60, mixup=4.0, cutmix=4.0, class_weights=(1, 2, 5)
    )
    assert 15 < sum(np.ptp(example) == 0 for example in inputs) < 45
    shares = weights[:, None] * targets / [1, 2, 5]
    assert_close(shares.sum(1), np.ones(60))
    assert_close(shares @ np.arange(3.0), inputs.mean((1, 2, 3)))


def test_the_margin_loss_takes_soft_targets():
    class Fixed(hj.models.CapsuleNet):
        def __call__(self, images, *_, **__):
            return hj.models.CapsuleOutput(np.array([[0.5, 0.3]]), None, images)

    x = np.ones((1, 2, 2, 1), np.float32)
    batch = hj.Batch(x, np.array([0]), x, targets=np.array([[0.75, 0.25]]))
    losses, _ = jax.jit(lambda: Fixed(2).apply({}, batch, True, method="losses"))()
    as_first, as_second = 0.4**2 + 0.5 * 0.2**2, 0.5 * 0.4**2 + 0.6**2
    assert losses[0] == pytest.approx(0.75 * as_first + 0.25 * as_second)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, use_bias=False, name="head")(x.mean((1, 2)))


def test_steps_smooth_weigh_and_average_as_numpy_does():
    images = np.random.default_rng(0).integers(256, size=(6, 1, 1, 3), dtype=np.uint8)
    labels, rows = np.array([0, 0, 0, 1, 1, 2]), np.arange(6)
    keys = {"class_weights": "balanced", "label_smoothing": 0.3, "ema": 0.6}
    config = resolve(keys, model=Linear, optimiser=optax.sgd(1.0))
    preprocessing = data.Preprocessing(1, 1, 3)
    train = data.open_evaluation(
        {"x": images, "y": labels}, "012", preprocessing, data.Options(layout="NHWC")
    )
    learner = steps.Learner.of(config, preprocessing, config.task_for(3), 3, train)
    state, step = jax.jit(learner.initial_state)(0), learner.jitted_step()

    kernels, x = [np.array(state.variables["params"]["head"]["kernel"])], images[:, 0, 0] / 255
    targets, weights = 0.7 * np.eye(3)[labels] + 0.1, np.array([2 / 3, 1, 2])[labels, None]
    for _ in range(3):
        state, loss = step(state, steps.RawBatch(images[None], labels[None], rows[None]), 0)
        chances = scipy.special.softmax(x @ kernels[-1], 1)
        assert loss == pytest.approx(-np.sum(weights * targets * np.log(chances)) / 6, 1e-5)
        kernels.append(kernels[-1] - x.T @ (weights * (chances - targets)) / 6)
    average = np.average(kernels[1:], 0, weights=[0.36, 0.6, 1])
    assert_close(state.average["params"]["head"]["kernel"], average)


def test_the_average_is_what_is_validated_and_loaded(own_run):
    trained = hj.load(own_run, model=nets.Net)
    stored = runs.Checkpoints(own_run / "checkpoints").best(trained.history).arrays
    jax.tree.map(np.testing.assert_array_equal, trained.variables, stored["average"])
    assert np.any(
        stored["variables"]["params"]["head"]["bias"] != trained.variables["params"]["head"]["bias"]
    )
    (epoch,) = (epoch for epoch in trained.history if epoch["step"] == trained.step)
    assert trained.evaluate_validation().loss == pytest.approx(epoch["validation_loss"])


@pytest.mark.parametrize(
    ("name", "keys", "kernel", "rule"),
    [
        # Adam's first step is the rate times the gradient's sign; AdamW's decay is apart from it.
        ("adamw", {}, -0.1 * (1 - 0.5 * 10), -0.1),
        ("adam", {}, 0.1, -0.1),
        ("sgd", {"clip_norm": 1}, -0.1 * (0.6 - 0.5 * 10), -0.1 * 0.8),
        ("sgd", {"clip_norm": 6}, -0.1 * (3 - 0.5 * 10), -0.1 * 4),
    ],
)
def test_decay_has_exceptions_and_clipping_comes_first(name, keys, kernel, rule):
    options = {"name": name, "learning_rate": 0.1, "momentum": 0, "weight_decay": 0.5} | keys
    optimiser = make_optimiser(resolve({"optimiser": options | {"no_decay": "*/rule"}}), 10)
    params = {"head": {"kernel": np.float32(-10), "rule": np.float32(-10)}}
    gradients = {"head": {"kernel": np.float32(3), "rule": np.float32(4)}}
    updates, _ = jax.jit(lambda p: optimiser.update(gradients, optimiser.init(p), p))(params)
    assert updates["head"] == pytest.approx({"kernel": kernel, "rule": rule}, 1e-4)


@pytest.mark.parametrize(("name", "rates"), [("linear", [1, 0.5, 0]), ("constant", [1, 1, 1])])
def test_the_linear_and_constant_schedules_follow_their_warm_up(name, rates):
    config = {"optimiser.learning_rate": 1, "schedule": {"name": name, "warmup_fraction": 0.2}}
    rate = make_schedule(resolve(config), total_steps=100)
    assert rate(np.array([9, 20, 60, 100])).tolist() == pytest.approx([0.5, *rates])


def test_an_optimiser_of_ones_own_is_clipped_and_takes_no_second_schedule():
    optimiser = make_optimiser(resolve({"optimiser.clip_norm": 1}, optimiser=optax.sgd(2.0)), 1)
    assert optimiser.update(np.float32(7), optimiser.init(np.float32(0)))[0] == -2
    with refused("already has its learning rate"):
        hj.train({}, optimiser=optax.sgd(1.0), schedule=optax.constant_schedule(1.0))


def test_patience_ends_a_run_for_good(source, tmp_path, monkeypatch):
    scores, evaluate = iter([0.2, 0.1, 0.5, 0.5, 0.4]), loop.evaluate

    def scripted(*given):
        scored = evaluate(*given)
        scored.metrics["balanced_accuracy"] = next(scores)
        return scored

    monkeypatch.setattr(loop, "evaluate", scripted)
    flags = runs.own_flags(source, tmp_path, epochs=9, patience=2, class_weights="balanced")
    assert "not improved since epoch 3" in command("train", *flags).err
    (tmp_path / "result.json").unlink()
    assert command("train", *flags).status == 0
    trained = hj.load(tmp_path, model=nets.Net)
    assert (len(trained.history), trained.result["epoch"]) == (5, 4)
    assert best_step(trained.history) == 4 * runs.EPOCH_STEPS


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"patience": 1, "data.validation_fraction": 0}, "patience needs"),
        ({"class_weights": (1, 2)}, "2 numbers for 3 classes"),
        ({"class_weights": "equal"}, "must be balanced"),
        ({"ema": 1}, "below 1"),
        ({"freeze": ("body", "stem*")}, "'stem*' matches no parameter"),
        ({"freeze": "*"}, "none to train"),
        ({"optimiser.no_decay": "bias"}, "Did you mean '*/bias'?"),
        ({"dtype": "bfloat16"}, "needs a field dtype"),
    ],
)
def test_a_recipe_that_cannot_work_leaves_no_folder(tmp_path, changes, phrase):
    with refused(phrase):
        hj.train(changes, runs.arrays(), workdir=tmp_path / "run", model=nets.Net)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("found", "balanced"), [(0, 1 / 3), (6, 1 / 2)])
def test_always_naming_the_commonest_class_gets_a_warning(found, balanced):
    names, labels = ("a", "b", "c", "unseen"), np.repeat([0, 1, 2], [200, 60, 12])
    arrays = {"x": np.zeros((272, 8, 8), np.uint8), "y": np.array(names)[labels]}
    split = data.open_evaluation(arrays, names, data.Preprocessing(8, 8, 1))
    guesses = np.repeat([0, 2], [272 - found, found])
    scored = Evaluation(split, Classification().fitted(names), np.eye(4)[guesses], np.zeros(272))
    assert scored.summary()["balanced_accuracy"] == pytest.approx(balanced)
    assert ("73.53% is no better" in scored.caution()) == (not found)


def test_eval_warns_too_and_shows_no_top_five_of_three(own_run, tmp_path):
    np.savez(tmp_path / "blank.npz", x=np.zeros((23, 8, 8, 3), np.uint8), y=np.arange(23) % 3)
    flags = f"--workdir={own_run}", f"--model={runs.NET}", f"--data={tmp_path / 'blank.npz'}"
    outcome = command("eval", *flags)
    assert "commonest class" in outcome.err
    assert "balanced 33.33%" in outcome.out and "top-5" not in outcome.out

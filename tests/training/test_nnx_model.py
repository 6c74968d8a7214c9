"""A user's NNX model trains, resumes and is used as a linen one is."""

import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import hyperjax as hj
from hyperjax.models import classifier, custom
from hyperjax.results import summary
from hyperjax.testing import assert_close, random_like
from hyperjax.training.config import resolve
from hyperjax.training.validate import require_trainable, variable_shapes
from hyperjax.weights import freezing
from tests.data.refusals import refused
from tests.results.commands import command
from tests.training import nnx_nets, runs

NET = f"{nnx_nets.__file__}:Net"
SHAPE = (8, 8, 3)


def flags(source, workdir):
    changes = {"model.name": NET, "model.rate": 0.5, "epochs": 2, "mixup": 0, "ema": 0}
    return runs.own_flags(source, workdir, **changes, freeze="body/1/bias")


@pytest.fixture(scope="module")
def nnx_run(source, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("nnx")
    assert command("train", *flags(source, workdir)).status == 0
    return workdir


def by_hand(variables):
    """The user's module, filled with ``variables`` by NNX's own means."""
    with nnx.use_eager_sharding(False):
        model = nnx_nets.Net(3, SHAPE, rngs=nnx.Rngs(0))
    for collection in variables.values():
        nnx.update(model, nnx.restore_int_paths(collection))
    model.eval()
    return model


def test_it_resumes_bit_for_bit(nnx_run, source, tmp_path):
    shutil.copytree(nnx_run, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / "10")
    (tmp_path / "result.json").unlink()
    assert "Resuming from step 5" in command("train", *flags(source, tmp_path)).err
    runs.assert_same_run(tmp_path, nnx_run)


def test_its_state_is_stored_under_its_own_paths_and_trained_unless_frozen(nnx_run):
    variables = runs.last_state(nnx_run)["variables"]
    first, second = variables["params"]["body"]["0"], variables["params"]["body"]["1"]
    assert sorted(variables) == ["batch_stats", "params"]
    assert "shared_rule" in first and "shared_rule" not in second
    assert first["bias"].any() and not second["bias"].any()
    assert variables["batch_stats"]["norm"]["mean"].all()


def test_it_is_evaluated_reported_and_exported(nnx_run, tmp_path):
    named, images = (f"--workdir={nnx_run}", f"--model={NET}"), runs.arrays()["x_test"]
    trained = hj.load(nnx_run, model=NET)
    inputs = trained.preprocessing.normalise(images / 255)
    scores = jax.jit(lambda: nnx.softmax(by_hand(trained.variables)(inputs)))()
    accuracy = np.mean(scores.argmax(-1) == runs.arrays()["y_test"])

    assert trained.config["model"] == {"name": NET, "width": 8, "rate": 0.5}
    assert json.loads(command("eval", *named, "--json").out)["accuracy"] == pytest.approx(accuracy)
    assert_close(trained.scores(images), scores)
    assert command("export", *named, f"--output={tmp_path / 'model'}").status == 0
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert_close(exported.call(images), scores)
    assert command("report", *named, f"--output={tmp_path / 'page'}").status == 0
    assert f"{accuracy:.2%}" in (tmp_path / "page").read_text()


def test_its_summary_names_and_counts_its_layers():
    rows = summary.layers(custom.create(nnx_nets.Net, 3, {}), SHAPE)
    assert rows == [
        ("body/0/shared_rule", "PHMRule", (2, 2), 8, 0),
        ("body/0", "PHM(2) dense", (8,), 192 * 8 // 2 + 8, 192 * 8),
        ("body/1", "PHM(2) dense", (8,), 8 + 8 + 8, 8 * 8),
        ("norm", "batch norm", (8,), 16, 0),
        ("head", "dense", (3,), 27, 24),
    ]


def test_the_summary_counts_each_layer_of_a_scan():
    class Deep(nnx.Module):
        def __init__(self, rngs):
            self.stack = nnx.vmap(lambda r: hj.nnx.VectormapDense(3, 3, rngs=r))(rngs.split(5))

        def __call__(self, x):
            run = nnx.scan(lambda layer, x: layer(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
            return run(self.stack, x.mean((1, 2)))

    rows = summary.layers(custom.create(Deep, 3, {}), SHAPE)
    assert rows == [("stack", "vectormap(3) dense", (3,), 5 * (3 + 9 + 3), 5 * 9)]


def test_the_summary_of_capsules_is_that_of_their_linen_twins():
    class Capsules(nnx.Module):
        def __init__(self, rngs):
            self.front = hj.nnx.DensePrimaryCapsules(SHAPE, window=3, rngs=rngs)
            self.routed = hj.nnx.RoutedCapsules(6, 8, 3, iterations=2, rngs=rngs)

        def __call__(self, x):
            return self.routed(self.front(x)).sum(-1)

    class Twin(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = hj.capsules.DensePrimaryCapsules(window=3, name="front")(x)
            return hj.capsules.RoutedCapsules(3, iterations=2, name="routed")(x).sum(-1)

    assert summary.layers(custom.create(Capsules, 3, {}), SHAPE) == summary.layers(Twin(), SHAPE)


def hosted(kind):
    """The model as the trainer sees it, with random variables, and a batch for it."""
    model = custom.create(kind, 3, {})
    variables = jax.tree.map(abs, random_like(variable_shapes(model, SHAPE)))
    images = random_like(np.zeros((4, *SHAPE), np.float32))
    return model, variables, hj.Batch(images, np.arange(4) % 3, images, None, np.eye(4, 3))


def trainer(model, variables, batch):
    def train(key):
        options = {"rngs": classifier.streams(key), "mutable": True}
        return model.apply(variables, batch, True, method="losses", **options)

    return jax.jit(train)


def test_its_dropout_follows_the_steps_key():
    train = trainer(*hosted(nnx_nets.Net))
    first, again, other = (train(jax.random.key(seed))[0][0] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()


def test_it_brings_its_loss_pictures_and_state_and_a_frozen_norm_uses_its_statistics():
    model, variables, batch = hosted(nnx_nets.Squares)
    with freezing.using_statistics(freezing.frozen_statistics(variables, ["norm"])):
        (losses, scores), after = trainer(model, variables, batch)(jax.random.key(0))

    (norm, head), statistics = map(variables["params"].get, ["norm", "head"]), after["batch_stats"]
    x = (batch.images.mean((1, 2)) - statistics["norm"]["mean"]) / statistics["norm"]["var"] ** 0.5
    logits = (x * norm["scale"] + norm["bias"]) @ head["kernel"] + head["bias"]
    assert_close(scores, 1 / (1 + np.exp(-logits)), 1e-3)
    assert_close(losses, np.square(scores - batch.targets).sum(-1))
    assert_close(statistics, variables["batch_stats"], 0)
    assert after["state"].keys() == {"notes"}
    assert after["state"]["notes"]["0"] == variables["state"]["notes"]["0"] + 1
    assert classifier.apply_pictures(model, variables, batch).keys() == {"negatives"}


@pytest.mark.parametrize(
    ("arguments", "overrides", "phrase"),
    [
        ("rngs", {}, "net.py, line 5: TypeError"),
        ("depth, rngs", {}, "Give --config.model.depth"),
        ("rngs, depth: int = 1", {"model.depth": 0.5}, "must be int"),
        ("rngs", {"model.rngs": 1}, "no field 'rngs'"),
    ],
)
def test_a_fault_is_named_before_training(tmp_path, arguments, overrides, phrase):
    file = tmp_path / "net.py"
    file.write_text(
        f"from flax import nnx\nclass Net(nnx.Module):\n  def __init__(self, {arguments}):\n"
        "    self.head = nnx.Linear(5, 3, rngs=rngs)\n  def __call__(self, x): return self.head(x)"
    )
    with refused(phrase):
        resolved = resolve({"model.name": f"{file}:Net"} | overrides)
        require_trainable(resolved, SHAPE, 3)

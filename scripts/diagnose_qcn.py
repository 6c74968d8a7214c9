"""Asks why QCN falls short of its paper on CIFAR-10. It is a diagnosis, and gives no fair score.

    python scripts/diagnose_qcn.py SOURCE qcn qcn_plus

Each model takes the paper's recipe twice, from our initial weights and from PyTorch's, and is
scored on the test set after every epoch.
"""

import argparse
import json
import math
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from hyperjax import data
from hyperjax.training import devices, loop, steps
from hyperjax.training.config import resolve


def as_in_pytorch(params: dict[str, Any]) -> dict[str, Any]:
    """Kernels and their biases from U(±1/√fan-in). A transposed convolution's is its fan-out."""
    flat, random = flatten_dict(params), np.random.default_rng(0)
    for (*layer, name), value in list(flat.items()):
        if (kernel := flat.get((*layer, "kernel"))) is not None:
            fan = kernel.size // kernel.shape[-2 if layer[-1].startswith("deconv") else -1]
            flat[*layer, name] = np.float32(random.uniform(-1, 1, value.shape) / math.sqrt(fan))
    return unflatten_dict(flat)


def test_accuracies(source: str, model: str, epochs: int) -> dict[str, list[float]]:
    """After each epoch, by where the initial weights are from."""
    overrides = {"model.name": model, "epochs": epochs, "data.validation_fraction": 0}
    config = resolve("qcn_cifar10", overrides)
    dataset = data.open_dataset(source, config.data)
    total = epochs * loop.epoch_steps(config, dataset)
    learner = steps.Learner.of(
        config, dataset.preprocessing, config.task_for(len(dataset.class_names)), total
    )
    train, initialise = steps.scan_steps(learner.jitted_step(), 1), jax.jit(learner.initial_state)
    images, labels = jax.device_put((dataset.train.images, dataset.train.labels))
    test_images = jax.device_put(np.array_split(np.asarray(dataset.test.images), 10))

    @jax.jit
    def predict(variables: Any, images: jax.Array) -> jax.Array:
        inputs = dataset.preprocessing.normalise(dataset.preprocessing.as_values(images))
        return learner.task.apply_scores(learner.model, variables, inputs).argmax(-1)

    def accuracies(state: steps.State) -> list[float]:
        found = []
        for epoch in range(epochs):
            order = data.epoch_order(len(labels), config.seed, epoch)
            rows = devices.batch_rows(order, config.batch_size)[:, 0]
            state, _ = train(state, steps.RawBatch(images[rows], labels[rows], rows), config.seed)
            predicted = np.concatenate([predict(state.variables, x) for x in test_images])
            found.append(float(np.mean(predicted == dataset.test.labels)))
        return found

    ours = initialise(config.seed)
    pytorch = initialise(config.seed, {"params": as_in_pytorch(ours.variables["params"])})
    return {"ours": accuracies(ours), "pytorch": accuracies(pytorch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="CIFAR-10, such as tfds:cifar10")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--epochs", type=int, default=50)
    arguments = parser.parse_args()
    for model in arguments.models:
        for start, found in test_accuracies(arguments.source, model, arguments.epochs).items():
            row = {"model": model, "start": start, "last": found[-1], "best": max(found)}
            print(json.dumps(row | {"epochs": found}), flush=True)


if __name__ == "__main__":
    main()

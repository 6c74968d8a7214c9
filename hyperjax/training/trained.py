"""A trained model, with its class names and preprocessing."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from hyperjax import data, inference
from hyperjax.data.files import user_path
from hyperjax.models import classifier, own
from hyperjax.training import devices, shipped, tuned_paths
from hyperjax.training.building import create_model, require_model_fits
from hyperjax.training.checkpoints import Checkpoint, Checkpoints, History, require_same_shapes
from hyperjax.training.evaluation import Evaluation, evaluate
from hyperjax.training.feeding import Feeder
from hyperjax.training.files import json_bytes, write_files
from hyperjax.training.held_out import HeldOut
from hyperjax.training.workdir import Run, WorkFolder
from hyperjax.weights import formats, onnx_files, portable, tensor_files

# Inputs are padded to one of these, so that few shapes are ever compiled.
_BATCH_SIZES = (1, 32)


class TrainedModel:
    """What `hyperjax.train` and `hyperjax.load` return.

    Attributes:
        model: The Flax module.
        variables: Its variables, as NumPy arrays. With ``ema``, their average.
        step: The step that they are from.
        class_names: The classes, in the order of the scores.
        preprocessing: How an image becomes the model's input.
        config: The resolved config, as nested dicts.
        history: The metrics of each epoch.
        result: The figures on the test split, or None while the run is unfinished.
        workdir: The work folder, if there is one.

    >>> hj.load(stored_run).scores(np.zeros((3, 12, 12), np.uint8)).shape
    (3, 2)
    """

    def __init__(
        self,
        run: Run,
        checkpoint: Checkpoint,
        history: History,
        workdir: Path | None,
        kind: own.ModelClass | None = None,
    ) -> None:
        self.model = create_model(run.config, len(run.class_names), kind)
        self.variables: dict[str, Any] = checkpoint.variables()
        if kind or workdir is None:  # A class or a file may have been edited.
            shapes = require_model_fits(self.model, run.preprocessing.shape)
            require_same_shapes(self.variables, shapes)
        self.step = checkpoint.step
        self.class_names, self.preprocessing = run.class_names, run.preprocessing
        self.config, self.history = run.config, history
        self.result: dict[str, Any] | None = None
        self.workdir, self._run = workdir, run
        self._held_out = HeldOut(run, WorkFolder(workdir).read_roster() if workdir else None)
        self._paths = tuned_paths.read(workdir) if workdir else {}
        self._prepared: dict[int, Callable[[ArrayLike], jax.Array]] = {}

    def scores(self, images: Any) -> np.ndarray:
        """``(images, classes)`` in [0, 1]: probabilities, or the lengths of class capsules.

        ``images`` is one array with a batch axis, or a list of paths, Pillow images and arrays.
        They get the preprocessing of the test split.
        """
        pixels = data.read_images(images, self.preprocessing)
        size = _BATCH_SIZES[len(pixels) > _BATCH_SIZES[0]]
        if size not in self._prepared:
            example = jnp.zeros((size, *self.preprocessing.shape))
            with tuned_paths.following(self._paths):
                self._prepared[size] = inference.prepare(
                    self.model,
                    self.variables,
                    example,
                    method=classifier.scores_of,
                    rngs=classifier.streams(),
                )
        scores = np.empty((len(pixels), len(self.class_names)), np.float32)
        for start in range(0, len(pixels), size):
            batch = pixels[start : start + size]
            padded = np.resize(batch, (size, *batch.shape[1:]))
            with tuned_paths.following(self._paths):
                found = self._prepared[size](self._inputs(padded))
            scores[start : start + size] = np.asarray(found)[: len(batch)]
        return scores

    def predict(self, images: Any) -> list[str]:
        """The name of each image's best class. See `scores`."""
        return [self.class_names[best] for best in self.scores(images).argmax(-1)]

    def evaluate(
        self,
        source: str | os.PathLike[str] | Mapping[str, ArrayLike] | data.Split | None = None,
        *,
        include_seen: bool = True,
    ) -> Evaluation:
        """Scores a source's test split, or all of it where it has no splits.

        Classes are matched by name. The default is the run's own test split, as it was in training.

        A ``source`` may hold images that the run trained or validated on. A warning and the split's
        description then count them. With ``include_seen=False`` they are left out, as by
        ``hyperjax eval``, unless there are no others. A `Split` is always scored as it is.
        """
        if isinstance(source, data.Split):
            split = source
        elif source is None:
            split = self._held_out.own("test")
        else:
            split = self._held_out.other(source, include_seen)
        batch_size = math.ceil(self.config["batch_size"] / self.config["accumulate"])
        variables = devices.replicate(self.variables)
        with tuned_paths.following(self._paths):
            return evaluate(
                self.model,
                variables,
                self.preprocessing,
                self.class_names,
                Feeder(split),
                batch_size,
            )

    def nnx_module(self) -> Any:
        """Your own NNX module, with the trained variables, in evaluation mode."""
        if not hasattr(self.model, "as_nnx"):
            name = type(self.model).__name__
            raise TypeError(f"{name} is a linen model: use .model and .variables.")
        return self.model.as_nnx(self.variables, self.preprocessing.shape)

    def export(self, path: str | os.PathLike[str], *, real: bool = False) -> None:
        """Writes the model in the format that the suffix of ``path`` names.

        ``.onnx`` is a graph from a batch of any size, as `data.read_images` gives it, to scores.
        ``.safetensors`` holds the weights, and `hyperjax.load` opens it; with ``real``, they are
        expanded, in PyTorch's layout. Both have the class names and preprocessing in their
        metadata. A suffix such as ``.pt`` is refused. Any other name gets a `jax.export` artefact
        like the graph, with that metadata beside it in ``path.json``.
        """
        file = user_path(path)
        kind = formats.named_by(file, real)
        preprocessing = dataclasses.asdict(self.preprocessing)
        description = {"class_names": self.class_names, "preprocessing": preprocessing}
        metadata = {key: json.dumps(value) for key, value in description.items()}
        trial = _random_examples(self.preprocessing)
        of_inputs = portable.scores_function(self.model, self.variables)

        def scores(images: jax.Array) -> jax.Array:
            return of_inputs(self._inputs(images))

        if kind == "onnx":
            files = {file: onnx_files.to_bytes(scores, trial, metadata)}
        elif kind == "safetensors":
            files = {file: self._real_weights(metadata) if real else self._weights(metadata)}
        else:
            files = {file: portable.to_bytes(scores, trial)}
            files[Path(f"{file}.json")] = json_bytes(description)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_files(files)

    def _weights(self, metadata: Mapping[str, str]) -> bytes:
        checkpoint = Checkpoint(self.step, {"variables": self.variables}, self.history)
        return shipped.Shipped(self._run, checkpoint, self.result).to_bytes(metadata)

    def _real_weights(self, metadata: Mapping[str, str]) -> bytes:
        from hyperjax.weights import torch_export  # It loads NNX.

        state = torch_export.state_dict(self.model, self.variables, self.preprocessing.shape)
        return tensor_files.to_bytes(state, {**metadata, "format": "pt"})

    def _inputs(self, images: ArrayLike) -> jax.Array:
        return self.preprocessing.normalise(self.preprocessing.as_values(jnp.asarray(images)))


def _random_examples(preprocessing: data.Preprocessing) -> np.ndarray:
    """A few with values like the data's, so that the scores are not saturated."""
    noise = np.random.default_rng(0).random((3, *preprocessing.shape), np.float32)
    if preprocessing.dtype == "uint8":
        return (255 * noise).astype(np.uint8)
    low, high = np.array(preprocessing.value_ranges or [(0, 1)], np.float32).T
    return low + (high - low) * noise


def load(workdir: str | os.PathLike[str], *, model: own.ModelLike | None = None) -> TrainedModel:
    """Opens a work folder at its best epoch by validation or, without validation, its latest.

    ``workdir`` may also be a ``.safetensors`` file that `TrainedModel.export` wrote.

    A run of your own model opens only with that ``model`` again: the class, or ``"net.py:Net"``.

    >>> model = hj.load(stored_run)
    >>> model.class_names
    ('dark', 'light')
    >>> model.predict(np.full((1, 12, 12), 230, np.uint8))
    ['light']
    """
    if shipped.is_named_so(path := user_path(workdir)):
        run, checkpoint, result = shipped.read(path)
        trained = TrainedModel(run, checkpoint, checkpoint.history, None, run.model_class(model))
        trained.result = result
        return trained
    folder = WorkFolder(workdir)
    run, history = folder.read_run(), folder.read_history()
    kind = run.model_class(model)
    folder.require_checkpoint()
    best = Checkpoints(folder.checkpoints).best(history)
    trained = TrainedModel(run, best, history, folder.path, kind)
    result = folder.read_result()
    if result and result["step"] == best.step:  # Where that checkpoint is lost, these are others.
        trained.result = result
    return trained

"""A trained model, with its class names and preprocessing."""

import dataclasses
import json
import logging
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
from hyperjax.data import TEST, VALIDATION, user_path
from hyperjax.errors import UserError
from hyperjax.models import classifier, own
from hyperjax.training import devices, shipped, tuned_paths
from hyperjax.training.building import require_model_fits
from hyperjax.training.checkpoints import Checkpoint, History, require_same_shapes
from hyperjax.training.evaluation import Evaluation, evaluate
from hyperjax.training.feeding import Feeder
from hyperjax.training.files import json_bytes, write_files
from hyperjax.training.held_out import INCLUDE_SEEN, HeldOut, Selection
from hyperjax.training.lineage import Lineage
from hyperjax.training.model_fields import without_removed
from hyperjax.training.own_code import require_same_model
from hyperjax.training.probes import ModelProbe
from hyperjax.training.workdir import Run, WorkFolder
from hyperjax.weights import formats, onnx_files, portable, tensor_files

log = logging.getLogger("hyperjax")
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
        lineage: Lineage | None = None,
    ) -> None:
        self.model = run.model(kind)
        self.variables: dict[str, Any] = checkpoint.variables()
        if workdir is None and kind is None:  # A file may have been edited.
            shapes = require_model_fits(self.model, run.preprocessing.shape)
            require_same_shapes(self.variables, shapes)
        self.step = checkpoint.step
        self.class_names, self.preprocessing = run.class_names, run.preprocessing
        self.config, self.history = without_removed(run.config, kind), history
        self.result: dict[str, Any] | None = None
        self.workdir, self._run, self._probe = workdir, run, checkpoint.probe
        folder = WorkFolder(workdir) if workdir else None
        records = (folder.read_roster(), folder.read_lineage()) if folder else (None, lineage)
        self._held_out = HeldOut(run, *records)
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
        include_seen: bool = False,
    ) -> Evaluation:
        """Scores a source's test split, or all of it where it has no splits.

        Classes are matched by name. The default is the run's own test split, as it was in training.

        Images that the run, its ``init_from`` or its ``teacher`` trained or validated on are left
        out, unless you ``include_seen``. It is an error if that leaves none.
        """
        held_out = self._held_out
        selection = held_out.own(TEST) if source is None else held_out.other(source, include_seen)
        return self._evaluate(selection, include_seen)

    def evaluate_validation(self) -> Evaluation:
        """Scores the run's own validation split, less any images that were trained on."""
        return self._evaluate(self._held_out.own(VALIDATION), include_seen=False)

    def _evaluate(self, selection: Selection, include_seen: bool) -> Evaluation:
        if selection.seen.all() and not include_seen:
            raise UserError(
                f"Every image of {selection.split.description} was used in training, so none is "
                f"held out. Name other data.\n{INCLUDE_SEEN}"
            )
        scored = score(self, selection.whole()) if include_seen else score_unseen(self, selection)
        if selection.seen.any() or not selection.is_certain:
            log.warning("Scored %s.", scored.split.description)
        return scored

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
            metadata |= shipped.as_metadata(self._held_out.lineage())
            files = {file: self._real_weights(metadata) if real else self._weights(metadata, file)}
        else:
            files = {file: portable.to_bytes(scores, trial)}
            files[Path(f"{file}.json")] = json_bytes(description)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_files(files)

    def _weights(self, metadata: Mapping[str, str], file: Path) -> bytes:
        checkpoint = Checkpoint(self.step, {"variables": self.variables}, self.history)
        if self._probe:  # The user may have changed the variables.
            probe = ModelProbe(self.model, self.preprocessing, len(self.class_names))
            checkpoint = checkpoint._replace(probe=probe.measure(self.variables))
        return shipped.Shipped(self._run, checkpoint, self.result).to_bytes(metadata, file)

    def _real_weights(self, metadata: Mapping[str, str]) -> bytes:
        from hyperjax.weights import torch_export  # It loads NNX.

        state = torch_export.state_dict(self.model, self.variables, self.preprocessing.shape)
        return tensor_files.to_bytes(state, {**metadata, "format": "pt"})

    def _inputs(self, images: ArrayLike) -> jax.Array:
        return self.preprocessing.normalise(self.preprocessing.as_values(jnp.asarray(images)))


def score(trained: TrainedModel, split: data.Split) -> Evaluation:
    """Of every image, seen or not."""
    batch_size = math.ceil(trained.config["batch_size"] / trained.config["accumulate"])
    variables = devices.replicate(trained.variables)
    with tuned_paths.following(trained._paths):
        return evaluate(
            trained.model,
            variables,
            trained.preprocessing,
            trained.class_names,
            Feeder(split),
            batch_size,
        )


def score_unseen(trained: TrainedModel, selection: Selection) -> Evaluation:
    """It has no examples where a benchmark's are all seen."""
    if not (selection.is_benchmark and selection.seen.any()):
        return score(trained, selection.unseen())
    whole, kept = score(trained, selection.whole()), ~selection.seen
    scores, losses = whole.scores[kept], whole.losses[kept]
    return Evaluation(selection.unseen(), whole.class_names, scores, losses, whole)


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
        run, best, result = shipped.read(path)
        kind = run.model_class(model)
        require_same_model(run, best, kind, path, trains=False)
        trained = TrainedModel(run, best, best.history, None, kind, shipped.lineage_of(path))
    else:
        folder = WorkFolder(path)
        run = folder.read_run()
        kind, best, result = run.model_class(model), folder.best_checkpoint(), folder.read_result()
        require_same_model(run, best, kind, path, trains=False)
        trained = TrainedModel(run, best, folder.read_history(), path, kind)
    if result and result["step"] == best.step:  # Where that checkpoint is lost, these are others.
        trained.result = result
    return trained

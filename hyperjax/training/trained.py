"""A trained model, with its class names and preprocessing."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from PIL import Image

from hyperjax import data, inference
from hyperjax.data import TEST, VALIDATION, user_path
from hyperjax.errors import UserError
from hyperjax.files import json_bytes, write_files
from hyperjax.models import classifier, custom
from hyperjax.training import devices, evaluation, probes
from hyperjax.training.checkpoints import Checkpoint, History, require_same_shapes
from hyperjax.training.evaluation import Evaluation
from hyperjax.training.leakage import INCLUDE_SEEN, HeldOut, Selection
from hyperjax.training.validate import variable_shapes
from hyperjax.training.workdir import Export, Run, Stored, WorkFolder, following, stored_at
from hyperjax.weights import export, onnx_files, tensor_files

log = logging.getLogger("hyperjax")
# Inputs are padded to one of these, so that few shapes are ever compiled.
_BATCH_SIZES = (1, 32)
Overrides = Mapping[str, Any] | None


class TrainedModel:
    """What `hyperjax.train` and `hyperjax.load` return.

    Attributes:
        model: The Flax module.
        variables: Its variables, as NumPy arrays. With ``ema``, their moving average.
        step: The step that they are from.
        class_names: The classes, in the order of the scores.
        preprocessing: How an image becomes the model's input.
        config: The config with all that it inherited, as nested dicts.
        history: The metrics of each epoch.
        result: The figures on the test split, or None while the run is unfinished.
        workdir: The work folder, if there is one.

    >>> hj.load(stored_run).scores(np.zeros((3, 12, 12), np.uint8)).shape
    (3, 2)
    """

    def __init__(
        self, run: Run, checkpoint: Checkpoint, history: History, stored: Stored | None = None
    ) -> None:
        self.model, self.variables, self.step = (
            run.build_model(),
            checkpoint.variables(),
            checkpoint.step,
        )
        self.class_names, self.preprocessing = run.class_names, run.preprocessing
        self.config, self.history = run.config.to_dict(), history
        self.result: dict[str, Any] | None = None
        self.workdir = stored.path if isinstance(stored, WorkFolder) else None
        self._run, self._has_probe = run, bool(checkpoint.probe)
        self._held_out = HeldOut(run, stored)
        self._tuned = stored.read_tuned() if stored else {}
        self._prepared: dict[int, Callable[[ArrayLike], jax.Array]] = {}

    def scores(self, images: Any, *, overrides: Overrides = None) -> np.ndarray:
        """``(images, classes)`` in [0, 1]: probabilities, or the lengths of class capsules.

        ``images`` is one array with a batch axis, or a list of paths, Pillow images and arrays.
        They get the preprocessing of the test split. ``overrides`` say how they are stored, where
        that differs from the run's data, as in ``{"data.pixel_range": (0, 4095)}``.
        """
        pixels = data.read_images(images, self.preprocessing, data_options(self, overrides))
        size = _BATCH_SIZES[len(pixels) > _BATCH_SIZES[0]]
        if size not in self._prepared:
            example = jnp.zeros((size, *self.preprocessing.shape))
            with following(self._tuned):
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
            with following(self._tuned):
                found = self._prepared[size](self._inputs(padded))
            scores[start : start + size] = np.asarray(found)[: len(batch)]
        return scores

    def predict(self, images: Any, *, overrides: Overrides = None) -> list[str]:
        """The name of each image's best class. See `scores`."""
        return [
            self.class_names[best] for best in self.scores(images, overrides=overrides).argmax(-1)
        ]

    def evaluate(
        self,
        source: str | os.PathLike[str] | Mapping[str, ArrayLike] | data.Split | None = None,
        *,
        include_seen: bool = False,
        overrides: Overrides = None,
    ) -> Evaluation:
        """Scores a source's test split, or all of it where it has no splits.

        Classes are matched by name. The default is the run's own test split, as it was in training.

        Images that the run, its ``init_from`` or its ``teacher`` trained or validated on are left
        out, unless you ``include_seen``. It is an error if that leaves none.

        ``overrides`` are the ``data.`` keys that describe ``source``, such as its columns.
        """
        if source is not None:
            selection = self._held_out.other(source, data_options(self, overrides), include_seen)
        elif overrides:
            raise UserError(f"{min(overrides)} describes other data. Name that with --data.")
        else:
            selection = self._held_out.own(TEST)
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
        kind = export.format_of(file, real)
        preprocessing = dataclasses.asdict(self.preprocessing)
        description = {"class_names": self.class_names, "preprocessing": preprocessing}
        metadata = {key: json.dumps(value) for key, value in description.items()}
        trial = probes.noise_examples(self.preprocessing)
        of_inputs = export.scores_function(self.model, self.variables)

        def scores(images: jax.Array) -> jax.Array:
            return of_inputs(self._inputs(images))

        if kind == "onnx":
            files = {file: onnx_files.to_bytes(scores, trial, metadata)}
        elif kind == "safetensors":
            metadata |= Export.lineage_metadata(self._held_out.lineage().to_bytes())
            files = {file: self._real_weights(metadata) if real else self._weights(metadata, file)}
        else:
            files = {file: export.to_jax_export(scores, trial)}
            files[Path(f"{file}.json")] = json_bytes(description)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_files(files)

    def _weights(self, metadata: Mapping[str, str], file: Path) -> bytes:
        # The probe is measured again, since the user may have changed the variables.
        probe = probes.ModelProbe(self._run).measure(self.variables) if self._has_probe else None
        checkpoint = Checkpoint(self.step, {"variables": self.variables}, self.history, probe)
        return Export(file).to_bytes(self._run, checkpoint, self.result, metadata)

    def _real_weights(self, metadata: Mapping[str, str]) -> bytes:
        from hyperjax.weights import torch_export  # It loads NNX.

        state = torch_export.state_dict(self.model, self.variables, self.preprocessing.shape)
        return tensor_files.to_bytes(state, {**metadata, "format": "pt"})

    def _inputs(self, images: ArrayLike) -> jax.Array:
        return self.preprocessing.normalise(self.preprocessing.as_values(jnp.asarray(images)))


def data_options(trained: TrainedModel, overrides: Overrides) -> data.Options:
    """What reads other data than the run's own."""
    given = {key.removeprefix("data."): value for key, value in (overrides or {}).items()}
    return trained._run.config.data.for_evaluation(**given)


def score(trained: TrainedModel, split: data.Split) -> Evaluation:
    """Of every image, seen or not."""
    variables = devices.replicate(trained.variables)
    with following(trained._tuned):
        return evaluation.evaluate(
            trained.model,
            variables,
            trained.preprocessing,
            trained.class_names,
            devices.Feeder(split),
            trained._run.config.microbatch_size,
        )


def score_unseen(trained: TrainedModel, selection: Selection) -> Evaluation:
    """It has no examples where a benchmark's are all seen."""
    if not (selection.is_benchmark and selection.seen.any()):
        return score(trained, selection.unseen())
    whole, kept = score(trained, selection.whole()), ~selection.seen
    scores, losses = whole.scores[kept], whole.losses[kept]
    return Evaluation(selection.unseen(), whole.class_names, scores, losses, whole)


def sheets(trained: TrainedModel, split: data.Split) -> dict[str, Image.Image]:
    classes = len(trained.class_names)
    return evaluation.sheets(
        trained.model, trained.variables, trained.preprocessing, classes, split
    )


def load(workdir: str | os.PathLike[str], *, model: custom.ModelLike | None = None) -> TrainedModel:
    """Opens a work folder at its best epoch by validation or, without validation, its latest.

    ``workdir`` may also be a ``.safetensors`` file that `TrainedModel.export` wrote.

    A run of a custom model opens only with that ``model`` again: the class, or ``"net.py:Net"``.

    >>> model = hj.load(stored_run)
    >>> model.class_names
    ('dark', 'light')
    >>> model.predict(np.full((1, 12, 12), 230, np.uint8))
    ['light']
    """
    stored = stored_at(workdir)
    run = stored.read_run().with_model(model)
    best = stored.best_checkpoint()
    if run.config.code.model:
        probes.require_same_model(run, best, stored.path, trains=False)
    elif isinstance(stored, Export):  # A file may have been edited.
        shapes = variable_shapes(run.build_model(), run.preprocessing.shape)
        require_same_shapes(best.variables(), shapes)
    return opened(run, best, stored)


def opened(run: Run, best: Checkpoint, stored: Stored) -> TrainedModel:
    trained, result = TrainedModel(run, best, stored.read_history(), stored), stored.read_result()
    if result and result["step"] == best.step:  # Where that checkpoint is lost, these are others.
        trained.result = result
    return trained

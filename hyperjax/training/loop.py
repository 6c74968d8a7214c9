"""The training loop, for any model."""

import collections
import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from hyperjax import data
from hyperjax.errors import UserError
from hyperjax.training import devices, interruption
from hyperjax.training.checkpoints import Checkpoint, Checkpoints, History, validation_score
from hyperjax.training.evaluation import evaluate
from hyperjax.training.feeding import Feeder, batch_rows
from hyperjax.training.optimisation import OwnOptax, make_optimiser, make_schedule
from hyperjax.training.probes import ModelProbe
from hyperjax.training.progress import Speedometer, progress_bar
from hyperjax.training.recipe import Recipe
from hyperjax.training.settings import Settings
from hyperjax.training.steps import (
    RawBatch,
    Teacher,
    Totals,
    initial_state,
    make_train_step,
    several_a_call,
    variables_to_use,
)
from hyperjax.training.workdir import WorkFolder

log = logging.getLogger("hyperjax")

# The host reads a loss only when this many later calls are queued, so the device never waits.
_CALLS_AHEAD = 2
# Unless told otherwise, an accelerator takes this many steps a call, or as many as hold this much.
_MOST_STEPS_IN_A_CALL, _MOST_VALUES_IN_A_CALL = 16, 2**26
# Several processes agree on whether to save or stop only this often, as it makes them wait.
_STEPS_BETWEEN_VOTES = 20


def epoch_steps(settings: Settings, dataset: data.Dataset) -> int:
    return math.ceil(len(dataset.train) / settings["batch_size"])


def steps_per_call(settings: Settings, shape: tuple[int, ...], platform: str) -> int:
    """The key's value or, where that is 0, what suits the device and examples of ``shape``."""
    if platform == "cpu":  # Its convolution is slow in a loop, and unrolling compiles every step.
        return 1
    if settings["steps_per_call"]:
        return settings["steps_per_call"]
    fitting = _MOST_VALUES_IN_A_CALL // (settings["batch_size"] * math.prod(shape))
    return min(max(fitting, 1), _MOST_STEPS_IN_A_CALL)


class Loop:
    """Takes a run from its start, or a checkpoint, to its last step.

    The order of the data, all that is random and the learning rate depend on the seed and the step
    alone, so a checkpoint needs nothing more to resume exactly. ``start`` is a checkpoint, or else
    any variables that take the place of the initial ones. ``options`` are those that opened the
    data, with all that ``init_from`` passed on. Each checkpoint records any ``probe``.
    """

    def __init__(
        self,
        settings: Settings,
        options: data.Options,
        model: nn.Module,
        own: OwnOptax,
        dataset: data.Dataset,
        folder: WorkFolder,
        start: Checkpoint | dict[str, Any],
        teacher: Teacher | None,
        probe: ModelProbe | None,
    ) -> None:
        self.settings, self.model, self.dataset, self.folder = settings, model, dataset, folder
        self.epoch_steps, self.probe = epoch_steps(settings, dataset), probe
        self.total_steps = settings["epochs"] * self.epoch_steps
        self.train = Feeder(dataset.train)
        self.validation = Feeder(dataset.validation) if dataset.validation else None

        optimiser = make_optimiser(settings, self.total_steps, own)
        self.schedule = make_schedule(settings, self.total_steps, own)
        self.knows_rate = own.optimiser is None or callable(own.optimiser)
        counts = np.bincount(dataset.train.labels, minlength=len(dataset.class_names))
        recipe = Recipe.of(settings, counts)
        self.train_step = make_train_step(model, optimiser, recipe, dataset.preprocessing, options)
        platform = jax.default_backend()
        self.call_steps = steps_per_call(settings, dataset.preprocessing.shape, platform)
        self.train_steps = several_a_call(self.train_step, settings["accumulate"])
        self.compiled_lengths: set[int] = set()
        self.seed = devices.replicate(np.int32(settings["seed"]))
        self.teacher = devices.replicate(teacher)
        initialise = jax.jit(
            functools.partial(initial_state, model, optimiser, recipe, dataset.preprocessing.shape),
            out_shardings=devices.replicated(),
        )
        self.step = 0
        self.history: History = []
        if isinstance(start, Checkpoint):
            self.state = start.state(initialise.eval_shape(self.seed))
            self.step, self.history = start.step, start.history
        else:
            self.state = initialise(self.seed, devices.replicate(start))
        with devices.all_or_none():
            if devices.is_leader():
                Checkpoints(folder.checkpoints).require_savable(self.state)
        self.logged_epochs = len(self.history)

        # The first step, the losses and the images of each call that the devices may still be in.
        self.pending: collections.deque[tuple[int, jax.Array, int]] = collections.deque()
        self.last_save = time.monotonic()
        self.saving: Future[None] | None = None

    def run(self) -> History:
        """Trains to the end, and returns each epoch's metrics."""
        with (
            progress_bar(self.step, self.total_steps) as self.bar,
            interruption.deferred_signals() as self.signals,
            ThreadPoolExecutor(1) as self.writer,
        ):
            while self.step < self.total_steps and not self._is_out_of_patience():
                self._epoch()
            self._finish_saving()
        if signal := devices.largest(max(self.signals, default=0))[0]:
            interruption.stop(signal)
        return self.history

    def _is_out_of_patience(self) -> bool:
        patience = self.settings["patience"]
        if not patience or len(self.history) <= patience:
            return False
        scores = [validation_score(epoch) for epoch in self.history]
        if max(scores[-patience:]) > max(scores[:-patience]):
            return False
        log.info(
            "Stopping early: validation has not improved since epoch %d.", np.argmax(scores) + 1
        )
        if self.step < self.settings["schedule"]["warmup_fraction"] * self.total_steps:
            log.warning(
                "The learning rate was still warming up, since the schedule spans all of "
                "--config.epochs. Lower that, or --config.schedule.warmup_fraction."
            )
        return True

    def _epoch(self) -> None:
        settings = self.settings
        epoch, done = divmod(self.step, self.epoch_steps)
        order = data.epoch_order(len(self.dataset.train), settings["seed"], epoch)
        rows = batch_rows(order, settings["batch_size"], settings["accumulate"])
        # Padding shows other examples, as a model may let it into its batch statistics.
        padding = np.resize(order.astype(rows.dtype), rows.shape) - len(order)
        rows = np.where(rows < 0, padding, rows)[done:]
        self.bar.set_description_str(f"Epoch {epoch + 1}/{settings['epochs']}", refresh=False)
        votes_every = 1 if jax.process_count() == 1 else _STEPS_BETWEEN_VOTES

        self.meter = Speedometer()
        for call_rows, raw in self._calls(rows, seed=settings["seed"] * 2**32 + epoch):
            before = self.step
            self._call(call_rows, raw)
            self._read_losses(_CALLS_AHEAD)
            if self.step // votes_every > before // votes_every and self.step % self.epoch_steps:
                self._save_or_stop(due=self._is_save_due())
        self._read_losses(0)
        self._record_epoch(self.meter.rate())
        self._save_or_stop(due=True)

    def _calls(self, rows: np.ndarray, seed: int) -> Iterator[tuple[np.ndarray, RawBatch]]:
        """Each call's rows, and its batches as one. The last call takes the steps left over."""
        whole, rest = np.split(rows, [len(rows) - len(rows) % self.call_steps])
        for calls in (whole.reshape(-1, self.call_steps, *rows.shape[1:]), rest[None]):
            if calls.size:
                batches = self.train.batches(calls.reshape(len(calls), -1, rows.shape[-1]), seed)
                yield from zip(calls, batches, strict=True)

    def _call(self, rows: np.ndarray, raw: RawBatch) -> None:
        """Queues some steps. The time to compile them stays out of the rate."""
        is_first, is_new = not self.compiled_lengths, len(rows) not in self.compiled_lengths
        self.compiled_lengths.add(len(rows))
        if is_new:
            self._read_losses(0)
        take = self.train_step if len(rows) == 1 else self.train_steps
        with self.meter.paused() if is_new else contextlib.nullcontext():
            self.state, losses = take(self.state, raw, self.seed, self.teacher)
        self.pending.append((self.step + 1, losses, int(np.sum(rows >= 0))))
        self.step += len(rows)
        if is_first and self.step % self.epoch_steps:
            # The first call also starts the device's libraries, so the rate and the bar begin here.
            losses.block_until_ready()
            self.bar.unpause()
            self._read_losses(0)
            self.meter = Speedometer()

    def _read_losses(self, leave: int) -> None:
        while len(self.pending) > leave:
            first_step, result, examples = self.pending.popleft()
            losses = np.ravel(np.asarray(result))
            for step, loss in enumerate(losses, first_step):
                if not math.isfinite(loss):
                    raise self._divergence(f"The loss is {loss} at step {step}")
            self.meter.images += examples
            status = f"loss {losses[-1]:.4f}, {self.meter.rate():,.0f} images/s"
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(len(losses))

    def _divergence(self, what: str) -> UserError:
        return UserError(
            f"{what}, so training stopped. The checkpoints in {self.folder.path} are from before.\n"
            "Try a lower --config.optimiser.learning_rate, in another --workdir."
        )

    def _record_epoch(self, images_per_second: float) -> None:
        totals = jax.device_get(self.state.totals)
        self.state = self.state._replace(totals=devices.replicate(Totals.zeros()))
        metrics = {
            "epoch": self.step // self.epoch_steps,
            "step": self.step,
            "train_loss": float(totals.loss / totals.examples),
            "train_accuracy": float(totals.correct / totals.examples),
            "images_per_second": images_per_second,
            "devices": jax.device_count(),
            "time": time.time(),
        }
        if self.knows_rate:
            metrics["learning_rate"] = float(self.schedule(self.step - 1))
        line = "Epoch {epoch}: loss {train_loss:.4f}, {images_per_second:,.0f} images/s"
        if self.validation:
            scored = evaluate(
                self.model,
                variables_to_use(self.state.variables, self.state.optimiser, self.state.average),
                self.dataset.preprocessing,
                self.dataset.class_names,
                self.validation,
                math.ceil(self.settings["batch_size"] / self.settings["accumulate"]),
            )
            if not math.isfinite(scored.loss):
                raise self._divergence(f"The validation loss is {scored.loss} at step {self.step}")
            metrics |= {"validation_loss": scored.loss, "validation_accuracy": scored.accuracy}
            line += ", validation accuracy {validation_accuracy:.2%}"
            if self.settings["class_weights"]:
                metrics["validation_balanced_accuracy"] = scored.balanced_accuracy
                line += ", balanced {validation_balanced_accuracy:.2%}"
        self.history.append(metrics)
        log.info(line.format(**metrics))

    def _is_save_due(self) -> bool:
        return time.monotonic() - self.last_save >= self.settings["checkpoint_seconds"]

    def _save_or_stop(self, due: bool) -> None:
        if self.saving and self.saving.done():
            self._finish_saving()
        save, signal = devices.largest(due, max(self.signals, default=0))
        if save or signal:
            self._save()
        if signal:
            self._finish_saving()
            devices.wait_for_leader()
            log.warning("Stopped and saved at step %d, in %s.", self.step, self.folder.path)
            interruption.stop(signal)

    def _save(self) -> None:
        """Copies the state to the host, and writes it while training goes on."""
        self._read_losses(0)
        self._finish_saving()
        checkpoint = Checkpoint.of(self.state, self.history)
        if not checkpoint.is_finite():
            raise self._divergence(f"The weights are not finite at step {self.step}")
        if devices.is_leader():
            if self.probe:
                checkpoint = checkpoint._replace(probe=self.probe.measure(checkpoint.variables()))
            self.saving = self.writer.submit(self._write, checkpoint)
        self.last_save = time.monotonic()

    def _write(self, checkpoint: Checkpoint) -> None:
        Checkpoints(self.folder.checkpoints).save(checkpoint)
        self.folder.append_history(checkpoint.history[self.logged_epochs :])
        self.logged_epochs = len(checkpoint.history)

    def _finish_saving(self) -> None:
        """Waits for the writer, and raises what it raised."""
        saving, self.saving = self.saving, None
        if saving:
            saving.result()

"""How long a model takes for an image, on one device, with fresh weights and random input."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from hyperjax import data, inference
from hyperjax.models import classifier
from hyperjax.tasks import Task
from hyperjax.training import steps
from hyperjax.training.config import Config
from hyperjax.training.validate import parameter_count, require_trainable, variable_shapes

_LEAST_ROUNDS, _LEAST_SECONDS = 5, 1.0
# Quick calls are queued for this long, as in training, so that the wait for one does not count.
_SECONDS_IN_A_TURN = 0.05
_STEPS_IN_A_RUN = 10_000  # It sets only constants of the schedule.


class Subject(NamedTuple):
    """A model by its config, with the sizes of its data."""

    config: Config
    preprocessing: data.Preprocessing
    classes: int

    @property
    def task(self) -> Task:
        return self.config.task_for(self.classes)

    def model(self) -> nn.Module:
        return self.config.build_model(self.task.num_outputs)

    def check(self) -> None:
        require_trainable(self.config, self.preprocessing.shape, self.classes)

    def parameters(self) -> int:
        return parameter_count(variable_shapes(self.model(), self.preprocessing.shape))


class Job(NamedTuple):
    """Something to time, and how many examples one call handles."""

    call: Callable[[], Any]
    examples: int


def inference_job(subject: Subject) -> Job:
    """Scores from prepared weights, in batches of the config's size."""
    config, preprocessing, _ = subject
    model, count = subject.model(), config.microbatch_size
    initialise = functools.partial(classifier.initial_variables, model, shape=preprocessing.shape)
    variables = jax.jit(initialise)(jax.random.key(0))
    inputs = preprocessing.normalise(preprocessing.as_values(_examples(subject, count)))
    scores = inference.prepare(
        model, variables, inputs, method=subject.task.scores_of, rngs=classifier.streams()
    )
    return Job(lambda: scores(inputs), count)


def training_job(subject: Subject) -> Job:
    """The trainer's own step: augmentation, the loss, its gradient and the update."""
    config, preprocessing, classes = subject
    learner = steps.Learner.of(config, preprocessing, subject.task, _STEPS_IN_A_RUN)
    step, seed = learner.jitted_step(), jax.device_put(np.int32(0))
    state = jax.jit(learner.initial_state)(seed)
    parts = config.accumulate, config.microbatch_size
    rows = np.arange(math.prod(parts), dtype=np.int32).reshape(parts)
    targets = learner.task.targets.stand_ins(
        rows.size, classes, preprocessing.shape, preprocessing.dtype
    )
    targets = targets.reshape(*parts, *targets.shape[1:])
    raw = jax.device_put(steps.RawBatch(_examples(subject, *parts), targets, rows))

    def train() -> jax.Array:
        nonlocal state
        state, loss = step(state, raw, seed)
        return loss

    return Job(train, rows.size)


def milliseconds(jobs: Sequence[Job]) -> list[float]:
    """Each job's median time for one example. They take turns, so that drift slows them alike."""
    calls = []
    for job in jobs:
        _seconds(job, 1)  # Compiles it.
        calls.append(math.ceil(_SECONDS_IN_A_TURN / _seconds(job, 1)))
    rounds: list[list[float]] = []
    while jobs and (len(rounds) < _LEAST_ROUNDS or np.sum(rounds) < _LEAST_SECONDS * len(jobs)):
        rounds.append(list(map(_seconds, jobs, calls)))
    medians = map(statistics.median, zip(*rounds, strict=True))
    return [
        float(f"{1000 * median / (count * job.examples):.4g}")
        for job, count, median in zip(jobs, calls, medians, strict=True)
    ]


def _seconds(job: Job, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = job.call()
    jax.block_until_ready(result)
    return time.perf_counter() - start


def _examples(subject: Subject, *counts: int) -> np.ndarray:
    preprocessing = subject.preprocessing
    values = np.random.default_rng(0).integers(256, size=(*counts, *preprocessing.shape))
    return values.astype(preprocessing.dtype)

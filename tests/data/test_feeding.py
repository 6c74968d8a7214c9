"""A split moves to the device when there is room for it, and feeds the same batches from there."""

import types

import jax
import numpy as np
import pytest

from hyperjax.data import open_dataset
from hyperjax.training.devices import Feeder, batch_rows
from tests.data.formats import as_arrays, two_splits


@pytest.mark.parametrize(
    ("limit", "peak", "passes_from_the_host"), [(9, 8, 0), (4, 2, 1), (4, 3, 3), (1, 0, 3)]
)
def test_a_split_stays_on_the_device_if_the_steps_leave_room(
    monkeypatch, limit, peak, passes_from_the_host
):
    split = open_dataset(as_arrays(two_splits((8, 8, 1)))).test
    size, passes, from_host = split.images.nbytes, [], split.batches
    memory = {"bytes_limit": limit * size, "peak_bytes_in_use": peak * size}
    card = types.SimpleNamespace(memory_stats=lambda: memory)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(split, "batches", lambda *given: passes.append(given) or from_host(*given))
    feeder, rows = Feeder(split, split.preprocessing), batch_rows(np.arange(16)[::-1], 8)
    for _ in range(3):
        for step, raw in zip(rows, feeder.batches(rows), strict=True):
            np.testing.assert_array_equal(raw.images, split.images[step])
            np.testing.assert_array_equal(raw.targets, split.labels[step])
    assert len(passes) == passes_from_the_host

"""The rates that a run shows, on a made-up clock."""

import json
import re
import time
import types

import numpy as np
import tqdm.std

from hyperjax.training import loop
from hyperjax.training.steps import Learner
from tests.training.runs import EPOCH_STEPS

COMPILE_SECONDS = 1000


class Device:
    """Takes a second for each step. Its clock moves only while the host waits for it."""

    def __init__(self):
        self.now, self.queued_until = 0.0, COMPILE_SECONDS

    def clock(self):
        self.now += 1e-9
        return self.now

    def wrap(self, train_step):
        def step(*arguments):
            state, loss = train_step(*arguments)
            self.queued_until += 1
            return state, Loss(self, self.queued_until, loss)

        return step


class Loss:
    def __init__(self, device, ready_at, value):
        self.device, self.ready_at, self.value = device, ready_at, value

    def block_until_ready(self):
        self.device.now = max(self.device.now, self.ready_at)

    def __array__(self):
        self.block_until_ready()
        return np.asarray(self.value)


def test_the_rate_and_the_time_left_count_finished_steps_and_no_compilation(
    train, tmp_path, monkeypatch, capsys
):
    device, make = Device(), Learner.jitted_step
    monkeypatch.setattr(Learner, "jitted_step", lambda *given: device.wrap(make(*given)))
    clocks = types.SimpleNamespace(**vars(time) | {"perf_counter": device.clock})
    monkeypatch.setattr(loop, "time", clocks)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_LINES", 0.5)
    monkeypatch.setattr(tqdm.std, "time", device.clock)
    assert train(epochs=2, batch_size=9) == 0  # Five whole batches an epoch.

    shown = re.findall(r"(\S+) left, loss \S+ (\S+) images/s", capsys.readouterr().err)
    assert len(shown) >= EPOCH_STEPS
    assert {rate for _, rate in shown} == {"9"}
    assert all(re.fullmatch(r"00:0\d", left) for left, _ in shown)
    epochs = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [round(epoch["images_per_second"], 3) for epoch in epochs] == [9, 9]

"""No path, signal or missing file loses work without a word."""

import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hyperjax as hj
from tests.data.refusals import refused
from tests.results.commands import assert_refused, command
from tests.training import nets, runs
from tests.training.test_resume import signal_at_step

URL = "memory://bucket/run"
COMMANDS = [
    "train --config=quickstart --workdir=URL",
    "train --config=URL",
    *(
        f"train --config=quickstart --config.{key}=URL"
        for key in ("init_from", "teacher", "data.source", "data.test_source")
    ),
    "train --config=qcn_mnist --config.data.tfds_dir=URL",
    "compare --config=quickstart --workdir=URL",
    "compare --config=quickstart --output=URL",
    "compare --show URL",
    "compare --config=quickstart --plot=URL.png",
    "eval --workdir=URL",
    "eval --workdir=RUN --data=URL",
    "predict --workdir=RUN URL",
    "export --workdir=RUN --output=URL",
    "report --workdir=RUN --output=URL",
    "compress --workdir=RUN --output=URL",
    "summary --workdir=URL",
]


@pytest.mark.parametrize("words", COMMANDS)
def test_a_url_is_refused_wherever_a_path_goes(words, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = command(*words.replace("URL", URL).replace("RUN", str(unbroken)).split())
    assert_refused(outcome, URL, "is a URL")
    assert not list(tmp_path.iterdir())


def test_so_is_one_in_a_path_object_unless_there_is_such_a_folder(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in (Path(URL), "simplecache::memory://bucket", f"file://{tmp_path}/run"):
        with refused("is a URL"):
            hj.train("quickstart", workdir=url)
    shutil.copytree(unbroken, Path(URL))
    assert hj.load("./memory:/bucket/run").result == hj.load(unbroken).result


def test_ctrl_c_without_a_work_folder_keeps_the_run(tmp_path, monkeypatch, caplog):
    def train(**given):
        return hj.train({"epochs": 2, "batch_size": 20}, runs.arrays(), model=nets.Net, **given)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    signal_at_step(monkeypatch, signal.SIGINT, 2)
    with pytest.raises(KeyboardInterrupt):
        train()
    (kept,) = re.findall("workdir='(.*)'", caplog.text)
    assert runs.saved_steps(Path(kept)) == [2]
    assert train(workdir=kept).result["loss"] == train().result["loss"]
    assert list(tmp_path.iterdir()) == [Path(kept)]


@pytest.mark.parametrize("gone", [[], ["result.json"], ["metrics.jsonl"]])
def test_deleted_checkpoints_are_named_as_the_cause(unbroken, source, tmp_path, gone):
    shutil.copytree(
        unbroken, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["checkpoints", *gone]
    )
    assert_refused(command("train", *runs.flags(source, tmp_path)), "checkpoints are gone")
    assert_refused(command("eval", f"--workdir={tmp_path}"), "checkpoints are gone")
    flags = runs.flags(source, tmp_path / "next", init_from=tmp_path)
    assert_refused(command("train", *flags), "checkpoints are gone")


def test_the_result_of_a_lost_checkpoint_is_not_given_to_another(unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / str(hj.load(unbroken).step))
    assert hj.load(tmp_path).result is None


def test_each_epoch_is_logged_once(source, tmp_path):
    assert command("train", *runs.own_flags(source, tmp_path, checkpoint_seconds=0)).status == 0
    assert [epoch["epoch"] for epoch in runs.metrics(tmp_path)] == [1, 2, 3, 4]
    events = EventAccumulator(str(tmp_path), purge_orphaned_data=False).Reload()
    assert [event.value for event in events.Scalars("epoch")] == [1, 2, 3, 4]


def test_a_refused_run_leaves_no_folder_but_those_that_were_there(tmp_path):
    (tmp_path / "there").mkdir()
    for workdir in ("there", "there/new/run"):
        with refused("does not exist"):
            hj.train("quickstart", tmp_path / "gone.npz", workdir=tmp_path / workdir)
        assert list(tmp_path.rglob("*")) == [tmp_path / "there"]


SLOW_CONFIG = """
import pathlib, time
def get_config():
    pathlib.Path(__file__).with_name("reached").touch()
    time.sleep(60)
"""


@pytest.mark.slow
def test_sigterm_ends_a_distributed_run_before_its_loop(tmp_path):
    (tmp_path / "config.py").write_text(SLOW_CONFIG)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--config={tmp_path / 'config.py'}", f"--workdir={tmp_path / 'run'}"]
    flags += [f"--coordinator={address}", "--processes=1", "--process-id=0"]
    with runs.start(flags) as process:
        while not (tmp_path / "reached").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM

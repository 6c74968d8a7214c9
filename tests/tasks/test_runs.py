"""Each task from training to an export, as a user goes."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from safetensors.numpy import load_file
from sklearn import metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hyperjax as hj
from hyperjax.testing import assert_close
from tests.results import pages
from tests.results.commands import assert_refused, command
from tests.tasks.problems import problem
from tests.training.runs import assert_same_run, saved_steps

pytestmark = pytest.mark.slow


class Run(NamedTuple):
    task: str
    config: dict
    arrays: dict
    source: object
    trained: object


@pytest.fixture(
    scope="module", params=["multilabel", "regression", "segmentation", "reconstruction"]
)
def run(request, tmp_path_factory):
    (config, arrays), folder = problem(request.param), tmp_path_factory.mktemp(request.param)
    np.savez(folder / "data.npz", **arrays)
    trained = hj.train(config, folder / "data.npz", workdir=folder / "run")
    return Run(request.param, config, arrays, folder / "data.npz", trained)


def test_its_result_is_that_of_its_predictions_and_beats_a_constant(run):
    rows, result = run.trained.evaluate().split.examples.rows, run.trained.result
    x, y = run.arrays["x"][rows], run.arrays["y"][rows]
    predicted = run.trained.predict(x)
    if run.task == "multilabel":
        flags = [[name in names for name in ("red", "blue")] for names in predicted]
        assert result["f1"] == pytest.approx(metrics.f1_score(y, flags, average="micro"))
        assert result["exact_match"] > 0.9
    elif run.task == "regression":
        assert result["mae"] == pytest.approx(metrics.mean_absolute_error(y, predicted), rel=1e-4)
        assert metrics.r2_score(y, predicted, multioutput="raw_values").min() > 0.8
    elif run.task == "segmentation":
        iou = metrics.jaccard_score(y.ravel(), predicted.ravel(), average="macro")
        assert result["mean_iou"] == pytest.approx(iou)
        assert iou > 0.9
    else:
        ours, noisy = (np.square(z - np.float64(y)).mean((1, 2, 3)) for z in (predicted, x))
        assert result["psnr"] == pytest.approx(np.mean(10 * np.log10(255**2 / ours)), abs=0.01)
        assert predicted.dtype == np.uint8
        assert ours.mean() < 0.7 * noisy.mean()
    assert len(run.trained.predict([])) == 0


def test_it_resumes_exactly_also_from_a_stream(run, tmp_path):
    def stop(epoch):
        if epoch["epoch"] == 2:
            raise ConnectionError

    keys = {"workdir": tmp_path, "overrides": {"data.stream": True}}
    with pytest.raises(ConnectionError):
        hj.train(run.config, run.source, callbacks=[stop], **keys)
    assert saved_steps(tmp_path)[-1] == 18
    told = []
    hj.train(run.config, run.source, callbacks=[told.append], **keys)
    assert_same_run(tmp_path, run.trained.workdir)
    assert told == hj.load(tmp_path).history[2:]


def test_other_targets_do_not_resume(run, tmp_path):
    shutil.copytree(run.trained.workdir, tmp_path / "run")
    np.savez(tmp_path / "other.npz", **run.arrays | {"y": run.arrays["y"][::-1]})
    with pytest.raises(ValueError, match="training data has changed"):
        hj.train(run.config, tmp_path / "other.npz", workdir=tmp_path / "run")


def test_every_export_gives_its_scores(run, tmp_path):
    x = run.arrays["x"][:5]
    expected = run.trained.scores(x)
    for name in ("m.onnx", "m.safetensors", "m.jaxexport"):
        run.trained.export(tmp_path / name)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    artefact = jax.export.deserialize(bytearray((tmp_path / "m.jaxexport").read_bytes()))
    reloaded = hj.load(tmp_path / "m.safetensors")
    for found in (*session.run(None, {"inputs": x}), artefact.call(x), reloaded.scores(x)):
        assert_close(found, expected, 1e-4)
    assert reloaded.result["loss"] == run.trained.result["loss"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["task"]) == run.task
    run.trained.export(tmp_path / "real.safetensors", real=True)
    assert (
        sum(x.size for x in load_file(tmp_path / "real.safetensors").values())
        > run.trained.result["parameters"]
    )


def test_a_stored_export_gives_the_result_that_it_records(run):
    """These files are as releases wrote them."""
    stored = hj.load(Path(__file__).with_name("stored") / f"version5_{run.task}.safetensors")
    scored = stored.evaluate(run.arrays)  # It leaves out the examples that were trained on.
    assert scored.metrics == pytest.approx({k: stored.result[k] for k in scored.metrics}, rel=1e-3)


def test_eval_and_predict(run, tmp_path):
    workdir, trained = f"--workdir={run.trained.workdir}", run.trained
    printed = json.loads(command("eval", workdir, "--json").out)
    assert {name: printed[name] for name in trained.task.shown} == pytest.approx(
        {name: trained.result[name] for name in trained.task.shown}
    )
    assert "on 24 images" in command("eval", workdir).out
    for folder in "ab":
        (tmp_path / folder).mkdir()
        Image.fromarray(run.arrays["x"]["ab".index(folder)]).save(tmp_path / folder / "same.png")
    inputs, expected = (tmp_path / "a", tmp_path / "b"), trained.predict(run.arrays["x"][:2])
    assert_refused(command("predict", workdir, *inputs, "--top=2"), "--top")
    if not trained.task.targets.are_dense:
        lines = map(json.loads, command("predict", workdir, *inputs, "--json").out.splitlines())
        for line, one in zip(lines, expected, strict=True):
            assert line["prediction"] == pytest.approx(one)
        assert len(command("predict", workdir, *inputs).rows()) == 2
        return
    assert_refused(command("predict", workdir, *inputs), "--output")
    assert_refused(command("predict", workdir, *inputs, f"--output={inputs[0]}"), "already")
    rows = command("predict", workdir, *inputs, f"--output={tmp_path / 'out'}").rows()
    np.testing.assert_array_equal([Image.open(row["Prediction"]) for row in rows], expected)


def test_its_report_notebook_view_and_tensorboard(run, tmp_path):
    page = pages.read_page(hj.report(run.trained.workdir, tmp_path / "page.html"))
    (worst,) = pages.of_class(page, "mistakes")
    scored, is_dense = run.trained.evaluate(), run.trained.task.targets.are_dense
    assert pages.text(worst[0]).endswith(scored.split.name(scored.losses.argmax()))
    assert len(list(worst[0].iter("img"))) == (3 if is_dense else 1)
    assert len(pages.of_class(page, "chart")) == (run.task == "regression")
    assert run.trained._repr_html_().count("<img") == 2

    events = EventAccumulator(str(run.trained.workdir)).Reload()
    assert len(events.Scalars(f"validation_{run.trained.task.shown[0]}")) == 4
    assert events.Tags()["images"] == ["predictions"] * is_dense
    (config,) = events.Tensors("config/text_summary")
    assert f'    task = "{run.task}"' in config.tensor_proto.string_val[0].decode()


def test_compare_gives_the_mean_and_spread_of_folds(run, tmp_path):
    keys = {"overrides": {"epochs": 1}, "plot": tmp_path / "plot.png", "workdir": tmp_path}
    table, metric = hj.compare(run.config, run.arrays, folds=2, **keys), run.trained.task.shown[0]
    tested = [hj.load(tmp_path / "base" / f"seed=0,fold={fold}").result for fold in (0, 1)]
    assert [result["examples"] for result in tested] == [60, 60]
    shown = command("compare", "--show", tmp_path / "comparison.json")
    assert shown.out == f"{table}\n"
    ((*_, (title, cell)),) = [list(row.items())[:5] for row in shown.rows()]
    values = np.array([result[metric] for result in tested]) * (100 if "%" in title else 1)
    mean, spread = map(float, cell.split(" ± "))
    assert (mean, spread) == (
        pytest.approx(values.mean(), rel=1e-3),
        pytest.approx(values.std(ddof=1), rel=0.05, abs=0.006),
    )
    assert "Test" not in hj.compare(run.config, run.arrays, folds=2, validation_only=True, **keys)
    with pytest.raises(ValueError, match="has changed"):
        hj.compare(run.config, run.arrays | {"x": 255 - run.arrays["x"]}, folds=2, **keys)

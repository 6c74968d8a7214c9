"""Times, the extra columns and the plot. No test here depends on how long anything takes."""

import json
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from hyperjax.results import comparison, plot, timing
from tests.results.commands import TINY_RESNET, assert_refused, command

BOTH = "--vary=model.name=qphm18,resnet18"


@pytest.fixture
def results(monkeypatch):
    """What each timed call gave, and for how many examples. The nth takes n ms an example."""
    found = []

    def count(jobs):
        found.extend((np.asarray([call(), call()]), examples) for call, examples in jobs)
        return list(range(1, len(found) + 1))[-len(jobs) :]

    monkeypatch.setattr(timing, "milliseconds", count)
    return found


@pytest.fixture
def clock(monkeypatch):
    """Time passes only as seconds are added to this list."""
    spent = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    return spent


def test_a_time_is_for_one_example_and_leaves_out_compiling_and_a_stall(clock):
    seconds = iter([30, 0.002, 0.002, 0.7, *[0.002] * 1000])
    assert timing.milliseconds([timing.Job(lambda: clock.append(next(seconds)), 8)]) == [0.25]


def test_a_machine_that_grows_slower_leaves_equal_jobs_nearly_equal(clock):
    job = timing.Job(lambda: clock.append(1 + len(clock) / 10), 1)
    first, second = timing.milliseconds([job, job])
    assert second / first < 1.1


@pytest.mark.slow
def test_time_only_steps_and_scores_each_variant_with_no_data_and_no_run(results, tmp_path):
    flags = "--config.data.source=nowhere", "--config.batch_size=6", "--config.accumulate=2"
    sizes = "--image=5x4x3", "--classes=7", f"--plot={tmp_path / 'times.png'}"
    outcome = command(
        "compare", *TINY_RESNET, *flags, *sizes, BOTH, "--time-only", f"--workdir={tmp_path}"
    )
    (scores, scored), (losses, trained) = results[::2]
    assert losses[1] < losses[0]
    assert (trained, scored, scores.shape) == (6, 3, (2, 3, 7))
    assert outcome.rows()[1] == {
        "Model": "resnet18",
        "Parameters": str(9 * 4 * (3 + 4 + 4) + 3 * 2 * 4 + 5 * 7),
        "Training ms": "4.000",
        "Training speed": "0.75×",
        "Inference ms": "2.000",
        "Inference speed": "0.50×",
    }
    assert {path.name for path in tmp_path.iterdir()} == {"timing.json", "times.png"}
    assert command("compare", "--show", tmp_path / "timing.json").out == outcome.out
    panels = plot.draw([comparison.read(tmp_path / "timing.json")]).axes
    assert [[bar.get_width() for bar in axes.patches] for axes in panels] == [[3, 4], [1, 2]]


def test_a_grid_shows_its_best_seed_training_accuracy_and_inference_time(grid, results, tmp_path):
    workdir = shutil.copytree(grid.workdir, tmp_path / "copy")
    flags = "compare", *grid.flags, BOTH, f"--workdir={workdir}", "--columns=best,training"
    for index, row in enumerate(command(*flags, "--time").rows()):
        tests, trainings = [], []
        for folder in workdir.glob(f"model.name={row['Model']}/seed=*"):
            result = json.loads((folder / "result.json").read_text())
            epoch = (folder / "metrics.jsonl").read_text().splitlines()[result["epoch"] - 1]
            tests.append(100 * result["accuracy"])
            trainings.append(100 * json.loads(epoch)["train_accuracy"])
        assert row["Best %"] == f"{max(tests):.2f}"
        assert row["Training %"].startswith(f"{np.mean(trainings):.2f} ±")
        assert (row["Inference ms"], "Training ms" in row) == (f"{index + 1}.000", False)
    assert [scores.shape for scores, _ in results] == [(2, 64, 4)] * 2
    assert "Best %" not in command(*flags, "--validation-only").out


def variant(model, parameters, speed, accuracies, **more):
    runs = [
        {"test_accuracy": x, "validation_accuracy": x / 2, "images_per_second": speed}
        for x in accuracies
    ]
    fields = {"model": model, "parameters": parameters, "runs": runs, **more}
    return {"overrides": {}, "epochs": 1, "paper": None} | fields


STORED = {
    "format_version": 1,
    "config": "made_up",
    "overrides": {},
    "variants": [
        variant("_a$^$", 1000, 500, [0.5, 0.75], time={"inference_ms": 0.5}),
        variant("failed", None, None, []),
        variant("<b>", 3000, 250, [0.25]),
    ],
}


def points(axes):
    return [tuple(bars.lines[0].get_xydata()[0]) for bars in axes.containers]


def test_the_plot_has_mean_accuracy_against_parameters_and_both_times():
    figure = plot.draw([comparison.migrated(STORED)])
    expected = [[(1000, 62.5), (3000, 25)], [(2, 62.5), (4, 25)], [(0.5, 62.5)]]
    assert list(map(points, figure.axes)) == expected
    assert [text.get_text() for text in figure.legends[0].texts] == ["_a$^$", "<b>"]
    withheld = plot.draw([comparison.without_test(comparison.migrated(STORED))])
    assert points(withheld.axes[0]) == [(1000, 31.25), (3000, 12.5)]


def test_show_plots_any_names_and_refuses_to_plot_nothing(tmp_path):
    file, picture = tmp_path / "file.json", tmp_path / "new" / "plot.SVG"
    file.write_text(json.dumps(STORED))
    assert command("compare", "--show", file, f"--plot={picture}").status == 0
    assert ElementTree.parse(picture).getroot().tag.endswith("svg")
    file.write_text(json.dumps(STORED | {"variants": STORED["variants"][1:2]}))
    assert_refused(command("compare", "--show", file, f"--plot={picture}"), "nothing to plot")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--plot=figure.jpg", ".svg"),
        ("--columns=worst", "'worst'"),
        ("--image=9x9x1", "--time-only"),
        ("--time-only --seeds=2", "--seeds"),
        ("--time-only --time", "not allowed"),
        ("--time-only --image=8x8x1", "at least 9×9"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, flags, phrase):
    workdir = tmp_path / "grid"
    outcome = command("compare", "--config=quickstart", f"--workdir={workdir}", *flags.split())
    assert_refused(outcome, phrase)
    assert not workdir.exists()

"""``hyperjax compare``, against what each run's own work folder says."""

import json
import shutil
from xml.etree import ElementTree

import markdown
import numpy as np
import pytest

from hyperjax.results.grid import Request, plan
from tests.results.commands import TINY_RESNET, assert_refused, command

MODELS = ("qphm18", "resnet18")
BOTH = "--vary=model.name=qphm18,resnet18"


def figures(workdir, model):
    """Each seed's test accuracy and best validation accuracy, and the parameter count."""
    folders = [workdir / f"model.name={model}" / f"seed={seed}" for seed in (0, 1)]
    results = [json.loads((folder / "result.json").read_text()) for folder in folders]
    logs = [(folder / "metrics.jsonl").read_text().splitlines() for folder in folders]
    validation = [max(json.loads(line)["validation_accuracy"] for line in log) for log in logs]
    return [result["accuracy"] for result in results], validation, results[0]["parameters"]


def spread(accuracies):
    return f"{100 * np.mean(accuracies):.2f} ± {100 * np.std(accuracies, ddof=1):.2f}"


@pytest.fixture
def again(grid, tmp_path):
    """Runs compare in a copy of the finished grid."""
    shutil.copytree(grid.workdir, tmp_path / "copy")
    return lambda *flags: command("compare", *grid.flags, f"--workdir={tmp_path / 'copy'}", *flags)


def test_the_table_has_each_variants_mean_and_deviation(grid):
    assert grid.resumed.status == 0
    for model, row in zip(MODELS, grid.resumed.rows(), strict=True):
        test, validation, parameters = figures(grid.workdir, model)
        assert float(row.pop("Images/s").replace(",", "")) > 0
        assert row == {
            "Model": model,
            "Epochs": "2",
            "Seeds": "2",
            "Test %": spread(test),
            "Validation %": spread(validation),
            "Parameters": f"{parameters:,}",
        }


def test_the_result_file_has_every_seed_and_no_absolute_path(grid, pets):
    text = (grid.workdir / "comparison.json").read_text()
    stored = json.loads(text)
    assert str(pets.parents[1]) not in text
    assert (stored["config"], stored["overrides"]["data.source"]) == ("quickstart", "pets")
    for model, variant in zip(MODELS, stored["variants"], strict=True):
        test, validation, parameters = figures(grid.workdir, model)
        runs = [(r["seed"], r["test_accuracy"], r["validation_accuracy"]) for r in variant["runs"]]
        assert runs == list(zip((0, 1), test, validation, strict=True))
        assert (variant["overrides"], variant["parameters"]) == ({"model.name": model}, parameters)


def test_sigterm_saves_and_stops_the_whole_grid_which_then_resumes(grid):
    assert grid.interrupted.status == 143
    (begun,) = grid.stopped.glob("*/*")
    assert len((begun / "metrics.jsonl").read_text().splitlines()) == 1
    assert grid.resumed.err.count("Resuming from step") == 1


def test_finished_runs_are_not_redone(grid, again):
    outcome = again(BOTH)
    assert outcome.out == grid.resumed.out
    assert "Run " not in outcome.err


def test_a_new_key_extends_the_grid_and_a_run_that_diverges_spares_the_rest(grid, again):
    rates = "--vary=optimiser.learning_rate=1e38,0.001"
    outcome = again("--vary=model.name=resnet18", rates, "--seeds=1")
    assert outcome.err.count("Training resnet18") == 1
    assert_refused(outcome, "1 of 2 runs failed", "1e+38")
    failed, reused = outcome.rows()
    assert (failed["Seeds"], failed["Test %"]) == ("0", "-")
    assert reused["Test %"] == f"{100 * figures(grid.workdir, 'resnet18')[0][0]:.2f}"


def test_more_seeds_leave_only_those_to_do(grid, pets):
    fixed = {"epochs": 2, "data.source": str(pets)}
    fixed |= {"model.width": 4, "model.blocks": (1,), "model.method": "block"}
    (variant,) = plan(Request("quickstart", fixed), {"model.name": ["qphm18"]}, 3, grid.workdir)
    done = [(trial.config.seed, trial.is_finished()) for trial in variant.trials]
    assert done == [(0, True), (1, True), (2, False)]


def test_any_values_get_folders_of_their_own_beneath_the_workdir(tmp_path):
    sources = ["../a/b", "../a:b", "猫", "犬", "x" * 200, "x" * 201]
    variants = plan(Request("quickstart", {}), {"data.source": sources}, 1, tmp_path)
    folders = {variant.trials[0].folder.path.resolve() for variant in variants}
    assert len(folders) == len(sources)
    assert {folder.parents[1] for folder in folders} == {tmp_path}


def test_validation_only_shows_and_writes_no_test_figure(grid, again, tmp_path):
    outcome = again(BOTH, "--validation-only", f"--output={tmp_path / 'new' / 'tuning.json'}")
    assert outcome.rows() == [
        {name: cell for name, cell in row.items() if name != "Test %"}
        for row in grid.resumed.rows()
    ]
    variants = json.loads((tmp_path / "new" / "tuning.json").read_text())["variants"]
    assert {run["test_accuracy"] for variant in variants for run in variant["runs"]} == {None}


def test_show_prints_stored_files_with_the_papers_figure(grid, tmp_path):
    path, other = grid.workdir / "comparison.json", tmp_path / "other.json"
    assert command("compare", "--show", path).out == grid.resumed.out
    stored = json.loads(path.read_text()) | {"config": "a|b"}
    stored["variants"][0]["paper"] = {"accuracy": 0.9503}
    other.write_text(json.dumps(stored))
    rows = command("compare", "--show", path, other).rows()
    assert [row["Paper %"] for row in rows] == ["-", "-", "95.03", "-"]
    assert "95.03" not in command("compare", "--show", other, "--validation-only").out
    lines = command("compare", "--show", path, other, "--markdown").out.splitlines()
    assert lines[1].startswith("| --- | --- | ---: |")
    assert lines[4].startswith(r"| a\|b | qphm18 | 2 | 2 |")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("[", "not a result"),
        ('{"format_version": 1}', "not a result"),
        ("[]", "not a result"),
        ('{"format_version": 3}', "Upgrade"),
    ],
)
def test_show_refuses_other_files(tmp_path, content, phrase):
    (tmp_path / "file").write_text(content)
    assert_refused(command("compare", "--show", tmp_path / "file"), phrase)


@pytest.mark.parametrize(
    "name", ["<b>a</b>", "*a* **b**", "_a_ __b__", "`a`", "[a](b)", "&amp;", "a\\|b", "a\nb", "a_b"]
)
def test_markdown_shows_a_name_as_its_text(grid, tmp_path, name):
    stored = json.loads((grid.workdir / "comparison.json").read_text())
    stored["variants"][0]["model"] = name
    (tmp_path / "file").write_text(json.dumps(stored))
    table = command("compare", "--markdown", "--show", tmp_path / "file").out
    cell = ElementTree.fromstring(markdown.markdown(table, extensions=["tables"])).find(".//td")
    assert (cell.text, list(cell)) == (name.replace("\n", "\\n"), [])


def test_a_grid_knows_its_data_at_another_path(grid, again, pets, tmp_path):
    moved = shutil.copytree(pets, tmp_path / "moved")
    assert again(BOTH, f"--config.data.source={moved}").out == grid.resumed.out
    next(moved.glob("*/*")).unlink()
    assert_refused(again(BOTH, f"--config.data.source={moved}"), "data has changed")


def test_a_changed_config_is_refused_with_its_key(again):
    assert_refused(again(BOTH, "--config.epochs=3"), "epochs was 2, now 3")


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--vary=model.nmae=qcn", ["Did you mean 'model.name'"]),
        ("--vary=model.name=quat18,qaut18", ["model.name=qaut18", "Did you mean 'quat18'"]),
        ("--vary=batch_size=8,0", ["batch_size=0", "whole number"]),
        ("--vary=data.image_size=(9,9),(9,9,9)", ["data.image_size=(9,9,9)"]),
        ("--vary=batch_size=8,8", ["same run twice"]),
        ("--vary=batch_size", ["KEY=A,B"]),
        ("--vary=batch_size=4 --vary=batch_size=8", ["given twice"]),
        ("--vary=epochs=1,2", ["both --config.epochs and --vary"]),
        ("--vary=seed=1,2", ["--seeds=N"]),
        ("--seeds=0", ["1 or more"]),
        ("--vary=data.source=sample,nowhere", ["nowhere"]),
        ("--vary=model.stem=small,large", ["model.stem=large"]),
        ("--vary=model.conv=real,octonion", ["cannot be built", "multiple"]),
        ("--validation-only --config.data.validation_fraction=0", ["validation split"]),
        ("--output=.", ["is a folder"]),
    ],
)
def test_a_mistake_is_refused_before_any_run(tmp_path, flags, phrases):
    common = *TINY_RESNET, f"--workdir={tmp_path / 'grid'}"
    model = [] if "model.name" in flags else ["--config.model.name=resnet18"]
    assert_refused(command("compare", *common, *model, *flags.split()), *phrases)
    assert not (tmp_path / "grid").exists()

"""Data is known by what it is, and what a run trained on never passes for held out."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import hyperjax as hj
from tests.data.formats import examples, write_folder
from tests.results.commands import assert_refused, command
from tests.results.pages import read_page, text
from tests.training import runs


def names(split):
    return {"/".join(Path(split.name(i)).parts[-2:]) for i in range(len(split))}


@pytest.fixture(scope="module")
def trained_on_a_folder(tmp_path_factory):
    """A run on 75 files with no splits, and the files of each split that it drew."""
    root = tmp_path_factory.mktemp("folder")
    write_folder(root / "data", *examples(75, (8, 8, 3)))
    assert command("train", *runs.flags(root / "data", root / "run")).status == 0
    dataset = hj.data.open_dataset(root / "data", hj.data.Options(validation_fraction=0.25))
    return root, {role: names(getattr(dataset, role)) for role in ("train", "validation", "test")}


@pytest.fixture
def own(trained_on_a_folder, tmp_path):
    """A copy of that run, with a copy of its data as its source."""
    root, splits = trained_on_a_folder
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    own = SimpleNamespace(data=tmp_path / "data", run=tmp_path / "run", **splits)
    configure(own.run, source=str(own.data))
    return own


def configure(workdir, **options):
    run = json.loads((workdir / "run.json").read_text())
    run["config"]["data"] |= options
    (workdir / "run.json").write_text(json.dumps(run))


def evaluate(workdir, *flags):
    outcome = command("eval", f"--workdir={workdir}", "--json", *flags)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def delete_one_a_class(folder):
    for name in ("ant", "bee", "cat"):
        min((folder / name).iterdir()).unlink()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("change", ["deleted", "deleted from the test", "added", "renamed"])
def test_a_changed_folder_gives_the_test_images_that_the_run_had(own, change, stream):
    configure(own.run, stream=stream)
    if change == "deleted":
        delete_one_a_class(own.data)
    elif change == "deleted from the test":
        (own.data / min(own.test)).unlink()
    elif change == "added":
        write_folder(own.data, *examples(6, (8, 8, 3), seed=1), suffix=".bmp")
    expected = {name for name in own.test if (own.data / name).exists()}
    if change == "renamed":
        for path in list(own.data.glob("*/*")):
            path.rename(path.with_stem(f"x{path.stem[::-1]}"))
        expected = {f"{name[:4]}x{name[4:8][::-1]}.png" for name in own.test}
    assert names(hj.load(own.run).evaluate().split) == expected


def test_a_report_keeps_to_the_runs_own_splits(own, monkeypatch):
    (own.data / min(own.train)).unlink()
    monkeypatch.setattr("hyperjax.training.curves.curves", lambda *_: {})
    scored = []
    monkeypatch.setattr(
        "hyperjax.results.mistakes.worst_mistakes", lambda e, _: scored.append(names(e.split)) or []
    )
    for flags in ([], ["--validation-only"], [f"--data={own.data}"]):
        assert command("report", f"--workdir={own.run}", *flags).status == 0
    assert scored == [own.test, own.validation, own.test]
    assert "less 59 images that were used in training" in text(read_page(own.run / "report.html"))


@pytest.mark.parametrize("has_roster", [True, False])
@pytest.mark.parametrize("form", ["folder", "npz"])
def test_its_own_data_elsewhere_gives_its_own_figures(own, tmp_path, form, has_roster):
    moved = own.data.rename(tmp_path / "moved [1]")
    if form == "npz":
        paths, moved = sorted(moved.glob("*/*")), tmp_path / "moved.npz"
        np.savez(moved, x=[Image.open(p) for p in paths], y=[p.parent.name for p in paths])
    if not has_roster:
        runs.forget_examples(own.run)
    found, result = evaluate(own.run, f"--data={moved}"), hj.load(own.run).result
    assert (found["examples"], found["classes"]) == (15, result["classes"])
    assert found["loss"] == pytest.approx(result["loss"])
    assert_refused(command("eval", f"--workdir={own.run}"), "--data")


def test_seen_images_that_are_scored_are_counted(own, caplog):
    found = evaluate(own.run, f"--data={own.data}", "--include-seen")
    assert found["examples"] == 75
    assert len(hj.load(own.run).evaluate(own.data, include_seen=True).scores) == 75
    assert "60 of these images were used in training" in found["data"]
    assert "60 of these images were used in training" in caplog.text
    for name in own.test:
        (own.data / name).unlink()
    flags = f"--workdir={own.run}", f"--data={own.data}"
    assert_refused(command("eval", *flags), "Every image", "--include-seen")
    assert_refused(command("report", *flags), "Every image", "--include-seen")
    assert "all of these images were used" in evaluate(own.run, flags[1], "--include-seen")["data"]
    assert_refused(command("eval", f"--workdir={own.run}"), "cannot be found again")


@pytest.mark.parametrize("form", ["run", "model.safetensors"])
def test_python_leaves_out_seen_images_however_they_are_given(own, form):
    hj.load(own.run).export(own.run.with_name("model.safetensors"))
    trained = hj.load(own.run.with_name(form))
    split = hj.data.open_evaluation(own.data, trained.class_names, trained.preprocessing)
    for source in (None, own.data, f"affine:{own.data}", split):
        scored = trained.evaluate(source)
        assert (names(scored.split), scored.whole) == (own.test, None)
    arrays = {"x": split.images, "y": [trained.class_names[label] for label in split.labels]}
    assert trained.evaluate(arrays).loss == pytest.approx(trained.result["loss"])


def test_training_images_in_a_given_test_split_are_left_out(unfinished):
    arrays = runs.arrays()
    for key in "xy":
        arrays[f"{key}_test"] = np.concatenate([arrays[f"{key}_test"], arrays[f"{key}_train"][:9]])
    np.savez(unfinished / "mixed.npz", **arrays)
    configure(unfinished, source=str(unfinished / "mixed.npz"))
    scored = hj.load(unfinished).evaluate()
    assert np.array_equal(scored.split.images, runs.arrays()["x_test"])
    assert np.array_equal(scored.whole.split.images, arrays["x_test"])


@pytest.mark.slow
def test_a_test_split_that_is_the_training_data_gives_no_accuracy(tmp_path):
    arrays = runs.arrays()
    arrays |= {"x_test": arrays["x_train"], "y_test": arrays["y_train"]}
    np.savez(tmp_path / "data.npz", **arrays)
    outcome = command("train", *runs.flags(tmp_path / "data.npz", tmp_path / "run"))
    assert "Test accuracy: none on 0 images" in outcome.out
    result = hj.load(tmp_path / "run").result
    assert (result["accuracy"], result["whole_split"]["examples"]) == (None, 60)
    assert command("report", f"--workdir={tmp_path / 'run'}").status == 0


@pytest.mark.slow
def test_copies_in_published_splits_count_only_in_the_whole_splits_figure(tmp_path):
    arrays = runs.arrays()
    more, labels = examples(9, (8, 8, 3), seed=5)
    for key, new in (("x", more), ("y", labels)):
        copies = arrays[f"{key}_train"][:7]
        arrays[f"{key}_test"] = np.concatenate([arrays[f"{key}_test"], copies])
        arrays[f"{key}_validation"] = np.concatenate([new, copies])
    arrays["y_test"][-7:] = (arrays["y_test"][-7:] + 1) % 3
    np.savez(tmp_path / "data.npz", **arrays)
    config, _, *flags = runs.flags(tmp_path / "data.npz", "")
    outcome = command("compare", config, *flags, "--seeds=1", f"--workdir={tmp_path / 'grid'}")
    folder = tmp_path / "grid" / "base" / "seed=0"
    trained = hj.load(folder)
    is_right = trained.scores(arrays["x_test"]).argmax(-1) == arrays["y_test"]
    unseen, whole = is_right[:23].mean(), is_right.mean()
    assert unseen != whole

    (row,) = outcome.rows()
    assert (row["Test %"], row["Whole split %"]) == (f"{100 * unseen:.2f}", f"{100 * whole:.2f}")
    assert command("report", f"--workdir={folder}").status == 0
    for shown in (
        command("train", *runs.flags(tmp_path / "data.npz", folder)).out,
        command("eval", f"--workdir={folder}").out,
        text(read_page(folder / "report.html")),
    ):
        assert f"{unseen:.2%}" in shown and f"{whole:.2%} on all 30" in shown
    loss = -np.log(trained.scores(more)[np.arange(9), labels]).mean()
    (epoch,) = (epoch for epoch in trained.history if epoch["step"] == trained.step)
    assert epoch["validation_loss"] == pytest.approx(loss, rel=1e-3)


@pytest.mark.parametrize("roster", [None, b"", b"PK damaged"])
def test_without_a_roster_a_changed_folder_is_refused(own, roster):
    for name in runs.RECORDS:
        (own.run / name).unlink()
        if roster is not None:
            (own.run / name).write_bytes(roster)
    assert names(hj.load(own.run).evaluate().split) == own.test
    delete_one_a_class(own.data)
    assert_refused(command("eval", f"--workdir={own.run}"), "have changed since training")
    outcome = command("eval", f"--workdir={own.run}", f"--data={own.data}")
    assert_refused(outcome, "does not record which")
    other = write_folder(own.data.with_name("other"), *examples(6, (8, 8, 3), seed=3))
    assert "does not record whether" in evaluate(own.run, f"--data={other}")["data"]


@pytest.mark.parametrize("has_roster", [True, False])
def test_a_run_resumes_on_data_that_has_moved(unfinished, unbroken, source, train, has_roster):
    if not has_roster:
        runs.forget_examples(unfinished)
    moved = shutil.copy(source, unfinished / "moved.npz")
    assert train(**{"data.source": moved}) == 0
    runs.assert_same_run(unfinished, unbroken)
    assert hj.load(unfinished).config["data"]["source"] == str(moved)
    assert (unfinished / "examples.npz").exists()


def test_a_finished_run_knows_its_data_elsewhere_and_no_other(own, tmp_path):
    moved = own.data.rename(tmp_path / "moved")
    assert "already finished" in command("train", *runs.flags(moved, own.run)).err
    Image.new("RGB", (8, 8)).save(moved / min(own.test))
    assert_refused(command("train", *runs.flags(moved, own.run)), "test data has changed", "moved")


def test_a_renamed_class_and_other_validation_labels_are_refused(own):
    (own.run / "result.json").unlink()
    before = runs.contents(own.run)
    (own.data / "cat").rename(own.data / "cow")
    assert_refused(command("train", *runs.flags(own.data, own.run)), "classes ('cat', 'cow')")

    arrays = {"class_names": ["ant", "bee", "cat"]}
    (own.data / "cow").rename(own.data / "cat")
    for role in ("train", "validation", "test"):
        paths = sorted(getattr(own, role))
        arrays[f"x_{role}"] = [Image.open(own.data / path) for path in paths]
        arrays[f"y_{role}"] = [arrays["class_names"].index(path[:3]) for path in paths]
    arrays["y_validation"].reverse()
    np.savez(own.data / "split.npz", **arrays)
    outcome = command("train", *runs.flags(own.data / "split.npz", own.run))
    assert_refused(outcome, "validation data has changed")
    assert runs.contents(own.run) == before

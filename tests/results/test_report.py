"""``hyperjax report``: what the page shows, against the model's own answers."""

import collections
import csv
import json
import shutil
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image

import hyperjax as hj
from hyperjax.results import mistakes
from hyperjax.training.evaluation import Evaluation
from tests.results.commands import CLASS_NAMES, TINY_RESNET, assert_refused, command
from tests.results.pages import cells, content, of_class, pixels, read_page, text


def report(path, *flags):
    outcome = command("report", f"--output={path / 'page.html'}", *flags)
    assert outcome.status == 0, outcome.err
    return read_page(path / "page.html")


@pytest.fixture(scope="module")
def phm(grid):
    return grid.workdir / "model.name=qphm18" / "seed=0"


@pytest.fixture(scope="module")
def page(phm, pets, tmp_path_factory):
    everything = f"--data={pets}", "--include-seen"
    return report(tmp_path_factory.mktemp("page"), "--workdir", phm, *everything)


@pytest.fixture(scope="module")
def answers(phm, pets):
    """For each file: its name, its true class, the predicted one, and by how much that leads."""
    model, files = hj.load(phm), sorted(pets.glob("*/*"))
    found = []
    for file, row in zip(files, model.scores(files), strict=True):
        scores = dict(zip(model.class_names, row, strict=True))
        truth, guess = file.parent.name, max(scores, key=scores.get)
        found.append((f"pets/{truth}/{file.name}", truth, guess, scores[guess] - scores[truth]))
    return found


def test_names_stay_text_and_the_page_needs_nothing_else(page, pets):
    assert [name for name in CLASS_NAMES if name not in text(page)] == []
    assert '<img src="ф' in text(page)
    assert not {element.tag for element in page.iter()} & {"script", "link", "iframe", "object"}
    links = [e.get(key) for e in page.iter() for key in ("src", "href") if key in e.attrib]
    assert all(link.startswith(("data:image/", "#")) for link in links)
    assert "url(" not in text(page)
    assert str(pets.parent) not in text(page)


def test_the_confusion_matrix_counts_every_image(page, answers):
    expected = collections.Counter((truth, guess) for _, truth, guess, _ in answers)
    (_, *guesses), *rows = cells(*of_class(page, "confusion"))
    shown = {
        (truth, guess): int(count)
        for truth, *counts in rows
        for guess, count in zip(guesses, counts, strict=True)
        if count
    }
    assert shown == expected
    pairs = [(truth, guess, n) for truth, guess, n in cells(*of_class(page, "confusions"))[1:]]
    assert sorted(pairs) == sorted((*k, f"{n} of 30") for k, n in expected.items() if k[0] != k[1])


def test_one_run_shows_its_config_its_epoch_and_each_classs_recall(page, answers, phm):
    found = collections.Counter(truth for _, truth, guess, _ in answers if truth == guess)
    expected = [[name, "30", f"{found[name] / 30:.2%}"] for name in CLASS_NAMES]
    assert sorted(cells(*of_class(page, "recalls"))[1:]) == sorted(expected)
    shown = [part for part in page.iter("details") if "open" in part.attrib]
    assert any(["model.width", "4"] in cells(part) for part in shown)
    assert f"weights of epoch {hj.load(phm).result['epoch']}." in text(page)


def test_the_worst_mistakes_come_first_with_their_own_images(page, answers, pets):
    by_name = {name: rest for name, *rest in answers}
    leads = []
    for figure in of_class(page, "mistakes")[0]:
        guess, truth, name = map(text, figure.iter("bdi"))
        assert [truth, guess] == by_name[name][:2]
        assert np.array_equal(pixels(figure.find("img")), Image.open(pets.parent / name))
        leads.append(by_name[name][2])
    assert leads == pytest.approx(sorted((a[3] for a in answers), reverse=True)[:24], abs=1e-5)


def test_the_rule_is_the_learned_one(page, phm):
    (rule,) = of_class(page, "rule")
    shown = np.array([cells(table) for table in rule.iter("table")], float)
    np.testing.assert_allclose(shown, hj.load(phm).variables["params"]["head"]["rule"], atol=0.005)


def test_a_grid_gives_a_row_and_a_curve_for_each_run(grid, phm, tmp_path):
    page = report(tmp_path, "--workdir", grid.workdir, phm)
    header, *rows = cells(page.find(".//table[@id='runs']"))
    assert (len(rows), header[-1]) == (4, "seed")
    for row, section in zip(rows, page.iter("section"), strict=True):
        result = json.loads((grid.workdir / row[0] / "result.json").read_text())
        assert row[header.index("Test")] == f"{result['accuracy']:.2%}"
        assert f"Accuracy {result['accuracy']:.2%}" in text(section)
        assert bool(of_class(section, "rule")) == (row[1] == "qphm18")
    colours = {key.get("style").split()[-1] for key in of_class(page, "key")}
    charts = [content(chart).decode() for chart in of_class(page, "charts")[0].iter("img")]
    assert (len(colours), len(charts)) == (4, 3)
    assert all(f"stroke: {colour}" in chart for colour in colours for chart in charts)


def test_an_unfinished_run_keeps_its_test_split_unseen(grid, tmp_path):
    page = text(report(tmp_path, "--workdir", grid.stopped))
    assert "1 of 2, unfinished" in page
    assert "a validation split held out of pets" in page


def test_validation_only_shows_no_test_figure(phm, tmp_path):
    page = report(tmp_path, "--workdir", phm, "--validation-only")
    header, row = cells(page.find(".//table[@id='runs']"))
    assert row[header.index("Test")] == "–"
    assert "a validation split" in text(page) and "test split" not in text(page)


def test_a_run_that_has_only_begun_gets_a_page_in_its_folder(phm, tmp_path):
    shutil.copy(phm / "run.json", tmp_path)
    assert command("report", "--workdir", tmp_path).status == 0
    assert "no checkpoint yet" in text(read_page(tmp_path / "report.html"))


def copy_with_config(run, folder, **changes):
    shutil.copytree(run, folder)
    stored = json.loads((folder / "run.json").read_text())
    stored["config"]["data"] |= changes.pop("data", {})
    stored["config"] |= changes
    (folder / "run.json").write_text(json.dumps(stored))
    return folder


def test_no_path_of_a_config_or_of_a_work_folder_reaches_the_page(phm, tmp_path):
    gone = {"source": "/home/secret/my pets", "test_source": "affine:/home/secret/my pets"}
    gone |= {"tfds_dir": "~/secret/tfds", "file_pattern": "../secret/{}.png"}
    paths = {"teacher": "/home/secret/wise", "teacher_model": "/home/secret/net.py:Net"}
    variant = "grid/teacher=_home_secret_wise-01234567/seed=0"
    folders = [
        copy_with_config(phm, tmp_path / place, data=gone, init_from="hf:timm/resnet18", **paths)
        for place in ("secret/run", "elsewhere/run", variant)
    ]
    page = report(tmp_path, "--workdir", *folders)
    assert "secret" not in (tmp_path / "page.html").read_text("utf-8")
    names = [row[0] for row in cells(page.find(".//table[@id='runs']"))[1:]]
    assert names == ["run (1)", "run (2)", "teacher=wise/seed=0"]
    shown = dict(cells(of_class(page, "config")[0]))
    assert (shown["teacher"], shown["teacher_model"]) == ("wise", "net.py:Net")
    assert (shown["init_from"], shown["data.test_source"]) == ("hf:timm/resnet18", "affine:my pets")


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_table_does_not_tell_where_its_files_are(phm, pets, tmp_path, monkeypatch, is_relative):
    shutil.copytree(pets, tmp_path / "secret" / "photos")
    table = tmp_path / "secret" / "lists" / "labels.csv"
    table.parent.mkdir()
    files = sorted(tmp_path.glob("secret/photos/*/*"))
    rows = [
        (f"../photos/{f.parent.name}/{f.name}" if is_relative else f, f.parent.name) for f in files
    ]
    with table.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file", "class"), *rows])
    monkeypatch.chdir(tmp_path)
    source = table.relative_to(tmp_path) if is_relative else table
    page = report(tmp_path, "--workdir", phm, f"--data={source}", "--include-seen")
    assert "secret" not in text(page)
    assert "labels.csv" in text(page) and '<img src="ф' in text(*of_class(page, "mistakes"))


def test_confusions_and_the_matrix_of_many_classes_need_no_square_of_them():
    classes, labels = 10_000, np.array([0, 0, 0, 9, 9_999, 9_999, 5_000])
    scores = np.zeros((len(labels), classes), np.float32)
    scores[np.arange(len(labels)), [9_990, 9_990, 0, 9_999, 10, 9_999, 5_001]] = 1
    names = tuple(map(str, range(classes)))
    task = hj.tasks.Classification().fitted(names)
    scored = Evaluation(SimpleNamespace(labels=labels), task, scores, np.zeros(len(labels)))
    tracemalloc.start()
    confusions = mistakes.commonest_confusions(scored, 2)
    counts = mistakes.pooled_confusion(scored, 1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < classes**2 / 10
    assert confusions == [("0", "9990", 2, 3), ("9", "9999", 1, 1)]
    found = {tuple(cell): counts[*cell] for cell in np.argwhere(counts)}
    assert found == {(0, 0): 1, (0, 999): 3, (500, 500): 1, (999, 1): 1, (999, 999): 1}


@pytest.mark.slow
def test_a_thousand_classes_and_then_their_data_gone(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(1000, 4, 4, 3), dtype=np.uint8)
    labels, source, run = np.arange(1000), tmp_path / "many.npz", tmp_path / "run"
    np.savez(source, x_train=images, y_train=labels, x_test=255 - images, y_test=labels)
    flags = "--config.model.name=resnet18", f"--config.data.source={source}", f"--workdir={run}"
    assert command("train", *TINY_RESNET, *flags).status == 0
    shades = pixels(*of_class(report(tmp_path, "--workdir", run), "heat-map")).sum(-1)
    assert np.array_equal(shades.argmin(1), hj.load(run).evaluate().predictions)
    assert (tmp_path / "page.html").stat().st_size < 300_000

    source.unlink()
    page = report(tmp_path, "--workdir", run)
    assert "many.npz" in text(*of_class(page, "note"))
    assert of_class(page, "charts")


@pytest.mark.slow
def test_capsule_dimensions_are_the_decoders_pictures(pets, tmp_path):
    small = {"epochs": 1, "model.width": 2, "model.method": "block", "data.validation_fraction": 0}
    trained = hj.train("quickstart", pets, workdir=tmp_path, overrides=small)
    params = trained.variables["params"]
    page = report(tmp_path, "--workdir", tmp_path)
    assert np.array_equal(
        pixels(*of_class(page, "reconstructions")), Image.open(tmp_path / "reconstructions.png")
    )

    image = pixels(*of_class(page, "example"))[None, ..., None] / 255
    capsules = np.array(jax.jit(trained.model.apply)(trained.variables, image).capsules[0])
    longest = np.linalg.norm(capsules, axis=-1).argmax()
    _, *rows = of_class(page, "dimensions")[0]
    assert [float(text(row[0])) for row in rows] == [step / 20 for step in range(-5, 6)]
    for row in rows:
        x = np.zeros((16, *capsules.shape))
        x[:, longest] = capsules[longest] + float(text(row[0])) * np.eye(16)
        x = x.reshape(16, -1)
        for index in range(3):
            layer = params["decoder"][f"dense{index}"]
            x = (np.maximum(x, 0) if index else x) @ layer["kernel"] + layer["bias"]
        shown = [pixels(picture).ravel() for picture in row.iter("img")]
        np.testing.assert_allclose(shown, 255 / (1 + np.exp(-x)), atol=0.51)


def test_mistakes_are_refused(phm, tmp_path):
    assert_refused(command("report", "--workdir", phm, tmp_path), "not a work folder")
    assert_refused(command("report", "--workdir", phm, f"--output={tmp_path}"), "is a folder")
    assert_refused(command("report", "--workdir", phm, "--data=nowhere"), "nowhere")

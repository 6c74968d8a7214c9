"""Groups stay in one split, and folds divide the data."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

import hyperjax as hj
from hyperjax import data
from hyperjax.data import Options
from hyperjax.training.config import parse_value
from tests.data.refusals import refused
from tests.training.test_trained import dark_and_light


def patients(seed, count=400, groups=40):
    """Groups of uneven sizes, each mostly of one of three uneven classes."""
    random = np.random.default_rng(seed)
    group = random.choice(groups, count, p=random.dirichlet(np.full(groups, 3)))
    usual = np.resize([0, 0, 0, 1, 1, 2], groups)[group]
    labels = np.where(random.random(count) < 0.8, usual, random.integers(3, size=count))
    return {
        "x": random.integers(256, size=(count, 4, 4), dtype=np.uint8),
        "y": labels,
        "groups": group,
    }


def rows_of(source, **keys):
    dataset = data.open_dataset(source, Options(**keys))
    return [
        split.examples.rows for split in (dataset.train, dataset.validation, dataset.test) if split
    ]


def assert_apart(groups, parts):
    for one, other in itertools.combinations(parts, 2):
        assert not set(groups[one]) & set(groups[other])


def unevenness(labels, folds):
    """How far the folds' shares of each class are from equal."""
    counts = np.array([np.bincount(labels[fold], minlength=3) for fold in folds])
    return (counts / counts.sum(0)).std(0).mean()


@pytest.mark.parametrize("seed", range(5))
def test_held_out_splits_have_whole_groups_and_about_their_share(seed):
    arrays = patients(seed)
    train, validation, test = parts = rows_of(arrays, split_seed=seed)
    assert_apart(arrays["groups"], parts)
    assert sorted(np.concatenate(parts)) == list(range(400))
    assert len(test) == pytest.approx(80, abs=12)
    assert len(validation) == pytest.approx(32, abs=12)
    assert set(arrays["y"][test]) == set(arrays["y"][train]) == {0, 1, 2}
    assert set(test) != set(rows_of(arrays, split_seed=seed + 1)[2])
    assert_apart(arrays["groups"], rows_of(arrays, per_class=10))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_grouped", [False, True])
def test_folds_test_each_example_once_and_are_about_as_even_as_scikit_learns(seed, is_grouped):
    arrays = patients(seed)
    labels, groups = arrays["y"], arrays["groups"] if is_grouped else np.arange(400)
    keys = {"folds": 5, "group_column": "" if is_grouped else None}
    runs = [rows_of(arrays, fold=fold, **keys) for fold in range(5)]
    for parts in runs:
        assert_apart(groups, parts)
    tests = [test for *_, test in runs]
    assert sorted(np.concatenate(tests)) == list(range(400))
    if is_grouped:
        theirs = [test for _, test in StratifiedGroupKFold(5).split(labels, labels, groups)]
        assert unevenness(labels, tests) < unevenness(labels, theirs) + 0.01
    else:
        theirs = [test for _, test in StratifiedKFold(5).split(labels, labels)]
        assert unevenness(labels, tests) == pytest.approx(unevenness(labels, theirs))
        assert np.ptp(list(map(len, tests))) <= 1


def test_as_many_folds_as_groups_leave_one_group_out():
    arrays = patients(0, groups=6)
    tested = [set(arrays["groups"][rows_of(arrays, folds=6, fold=k)[-1]]) for k in range(6)]
    assert sorted(map(list, tested)) == [[group] for group in range(6)]
    with refused("6 groups", "7 folds"):
        rows_of(arrays, folds=7)
    with refused("data.fold", "6"):
        Options(folds=6, fold=6)


def test_a_copy_of_an_image_moves_no_group():
    arrays = patients(0)
    arrays["x"][::2] = arrays["x"][1::2]
    assert_apart(arrays["groups"], rows_of(arrays))


def test_few_groups_still_give_a_test_split_or_a_message():
    arrays = patients(0)
    assert len(rows_of(arrays | {"groups": np.arange(400) % 2})) == 2
    with refused("only one group"):
        rows_of(arrays | {"groups": np.zeros(400)})


def test_given_splits_that_share_a_group_are_refused():
    arrays = patients(0)
    given = {f"{key}_train": x[:300] for key, x in arrays.items()}
    given |= {f"{key}_test": x[300:] for key, x in arrays.items()}
    with refused("is in both", "group_column=None"):
        rows_of(given)
    assert len(rows_of(given, group_column=parse_value("data.group_column", "None"))[-1]) == 100


def test_groups_must_say_which_split_they_are_for():
    x, y, groups = patients(0).values()
    with refused("groups_train"):
        rows_of({"x_train": x, "y_train": y, "groups": groups})


def test_a_run_of_an_earlier_format_keeps_the_splits_that_it_drew_without_groups(tmp_path):
    stored = Path(__file__).parents[1] / "training" / "stored" / "version4"
    config = json.loads((stored / "run.json").read_text())["config"]
    arrays = dark_and_light() | {"groups": np.arange(40) // 10, "mask": np.ones(40)}
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    assert hj.train(config, arrays, workdir=tmp_path).result == hj.load(stored).result


@pytest.mark.parametrize(
    "groups", [np.arange(399), np.full(400, np.nan), ["a", ""] * 200, np.ones((400, 2))]
)
def test_every_example_needs_a_group(groups):
    with refused("groups"):
        rows_of(patients(0) | {"groups": groups})


def test_a_test_source_with_an_unknown_key_is_refused(tmp_path):
    x, y, groups = patients(0).values()
    np.savez(tmp_path / "test.npz", x=x, y=y, patients=groups)
    with refused("unknown key", "'patients'"):
        rows_of(patients(1), test_source=str(tmp_path / "test.npz"))


def test_a_table_names_its_groups_in_any_case(tmp_path, caplog):
    arrays, lines = patients(0, 60, 6), ["file,class,Speaker"]
    for index, (image, label, group) in enumerate(zip(*arrays.values(), strict=True)):
        np.save(tmp_path / f"{index:02}.npy", image)
        lines.append(f"{index:02}.npy,{label},{'sS'[index % 2]}{group}{'.' * (index == 5)}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    assert_apart(arrays["groups"], rows_of(tmp_path / "table.csv", group_column="speaker"))
    assert "group_column" not in caplog.text
    with refused("'Speaker'", "group_column=None"):
        rows_of(tmp_path / "table.csv")
    assert sum(map(len, rows_of(tmp_path / "table.csv", group_column=None))) == 60
    by_speaker = data.Options(class_column="speaker", exact_labels=True)
    assert "s0" in data.open_dataset(tmp_path / "table.csv", by_speaker).class_names
    # Scoring draws no splits, and a run that has begun has drawn its own.
    known = data.open_dataset(arrays)
    scored = data.open_evaluation(tmp_path / "table.csv", known.class_names, known.preprocessing)
    assert len(scored) == 60
    assert data.open_dataset(tmp_path / "table.csv", preprocessing=known.preprocessing).test
    with refused("'patient'"):
        rows_of(tmp_path / "table.csv", group_column="patient")

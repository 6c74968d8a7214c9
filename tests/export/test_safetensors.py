"""One file holds a whole trained model, and a name never promises what its file is not."""

import contextlib
import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import hyperjax as hj
from hyperjax.errors import UserError
from hyperjax.training.workdir import Export
from hyperjax.weights import tensor_files
from tests.data.refusals import refused
from tests.export import subjects
from tests.results.commands import assert_refused, command
from tests.training import runs
from tests.training.test_trained import dark_and_light

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def file(stored_run, tmp_path):
    path = tmp_path / "model.safetensors"
    assert command("export", f"--workdir={stored_run}", f"--output={path}").status == 0
    return path


def edit(path, change):
    """``change(arrays, description)``, by someone who also gets rid of the checksums of text."""
    with safe_open(path, "numpy") as opened:
        metadata = opened.metadata()
    arrays, description = load_file(path), json.loads(metadata["hyperjax"])
    description.pop("model_checksum", None)
    description["format_version"] = 2
    change(arrays, description)
    save_file(arrays, path, {"hyperjax": json.dumps(description)})


def test_it_opens_as_its_work_folder_does(file, stored_run, tmp_path):
    ours, theirs = hj.load(file), hj.load(stored_run)
    jax.tree.map(np.testing.assert_array_equal, ours.variables, theirs.variables)
    for name in ("model", "step", "class_names", "preprocessing", "config", "history", "result"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.workdir is None
    assert "params/head/kernel" in load_file(file)
    assert Export(file).read_run().class_names == ("dark", "light")

    np.save(tmp_path / "one.npy", dark_and_light()["x"][1])
    outcome = command("predict", f"--workdir={file}", tmp_path / "one.npy", "--json")
    assert json.loads(outcome.out)["class"] == "light"


@pytest.mark.parametrize(("name", "kind"), [("own", subjects.Own), ("own_nnx", subjects.OwnNNX)])
def test_a_users_model_opens_only_when_it_is_named_again(name, kind, tmp_path):
    trained, path = subjects.trained(name), tmp_path / "model.safetensors"
    trained.export(path)
    with refused("--model", "model="):
        hj.load(path)
    again = hj.load(path, model=kind)
    jax.tree.map(np.testing.assert_array_equal, again.variables, trained.variables)
    assert again.class_names == subjects.NAMES


def test_it_never_runs_code_on_its_own_say(file, tmp_path):
    code = tmp_path / "code.py"
    code.write_text("open(__file__ + '.ran', 'w')")
    edit(file, lambda _, stored: stored["config"].update(model={"name": f"{code}:Net"}))
    assert_refused(command("eval", f"--workdir={file}"), "--model")
    edit(file, lambda _, stored: stored.update(config=str(code)))
    assert_refused(command("eval", f"--workdir={file}"), "damaged")
    assert not (tmp_path / "code.py.ran").exists()


@pytest.mark.parametrize(
    ("harm", "phrase"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "damaged"),
        (lambda path: path.write_text("version https://git-lfs"), "no safetensors file"),
        (lambda path: save_file({"fc.weight": np.ones(2)}, path), "init_from"),
        (lambda path: edit(path, lambda _, run: run["class_names"].append("grey")), "head/bias"),
        (lambda path: edit(path, lambda x, _: x["params/head/bias"].fill(9)), "checksum"),
        (lambda path: edit(path, lambda _, stored: stored.pop("class_names")), "damaged"),
        (lambda path: edit(path, lambda _, stored: stored.update(format_version=99)), "Upgrade"),
    ],
)
def test_a_file_that_cannot_be_opened_says_why(file, harm, phrase):
    harm(file)
    assert_refused(command("eval", f"--workdir={file}"), phrase)


def test_no_flipped_bit_of_the_header_goes_unnoticed(file):
    whole = file.read_bytes()
    end = whole.rindex(b"}", 0, 8 + int.from_bytes(whole[:8], "little"))
    names = [match.start() for match in re.finditer(rb"dark|light|params/head|sha256", whole)]
    random = np.random.default_rng(0)
    for place in [*names, *random.integers(8, end, 300)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(7)
        file.write_bytes(damaged)
        with refused("damaged"):
            hj.load(file)


def test_metadata_may_be_added(file):
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    save_file(load_file(file), file, metadata | {"licence": "MIT"})
    assert hj.load(file).class_names == ("dark", "light")


@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.stem)
def test_a_stored_export_opens_unless_a_name_is_damaged(stored, tmp_path):
    """These files are as releases wrote them."""
    assert hj.load(stored).predict(dark_and_light()["x"][:2]) == ["dark", "light"]
    for match in re.finditer(b"dark", stored.read_bytes()):
        damaged = bytearray(stored.read_bytes())
        damaged[match.start()] ^= 1
        (tmp_path / stored.name).write_bytes(damaged)
        with contextlib.suppress(UserError):
            assert hj.load(tmp_path / stored.name).class_names == ("dark", "light")


@pytest.mark.slow
def test_a_damaged_name_in_a_work_folder_is_noticed(tmp_path):
    hj.train(runs.SMALLEST, runs.arrays(), workdir=tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())
    stored["class_names"][0] = "1"
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with refused("run.json is damaged"):
        hj.load(tmp_path)


@pytest.mark.slow
def test_it_names_no_folder_above_itself_and_finds_its_data(tmp_path):
    project = tmp_path / "secret" / "project"
    project.mkdir(parents=True)
    np.savez(project / "data.npz", **runs.arrays())
    hj.train(runs.SMALLEST, project / "data.npz", workdir=project / "teacher")
    parents = dict.fromkeys(["teacher", "init_from"], project / "teacher")
    trained = hj.train(runs.SMALLEST | parents, project / "data.npz")
    trained.export(project / "out" / "model.safetensors")
    assert b"secret" not in (project / "out" / "model.safetensors").read_bytes()
    moved = project.rename(tmp_path / "moved")
    scored = hj.load(moved / "out" / "model.safetensors").evaluate()
    assert scored.loss == pytest.approx(trained.result["loss"])


def test_arrays_of_any_type_and_strides_come_back(tmp_path):
    turned = np.arange(6.0).reshape(2, 3).T
    arrays = {"turned": turned, "half": turned.astype(jnp.bfloat16), "count": np.int32(3)}
    (tmp_path / "file").write_bytes(tensor_files.to_bytes(arrays, {}))
    for name, array in tensor_files.read(tmp_path / "file").items():
        np.testing.assert_array_equal(array, arrays.pop(name), strict=True)
    assert not arrays


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--output=m.pt", "m.safetensors with --real"),
        ("--output=m.PTH", "PyTorch"),
        ("--output=m.tflite", ".onnx"),
        ("--output=m.onnx.gz", ".onnx"),
        ("--output=m.onnx --real", ".safetensors"),
        ("--real", "--output"),
    ],
)
def test_a_name_that_promises_another_format_is_refused(
    stored_run, tmp_path, monkeypatch, flags, phrase
):
    monkeypatch.chdir(tmp_path)
    assert_refused(command("export", f"--workdir={stored_run}", *flags.split()), phrase)
    assert not list(tmp_path.iterdir())


def test_python_refuses_such_a_name_too(tmp_path):
    with refused("m.h5"):
        subjects.trained("qcn").export(tmp_path / "m.h5")


def test_a_file_is_not_replaced_by_its_own_real_weights(file):
    assert_refused(command("export", f"--workdir={file}", f"--output={file}", "--real"), "another")


def test_the_missing_extra_is_named(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    assert_refused(command("eval", f"--workdir={file}"), "hyperjax[hub]")

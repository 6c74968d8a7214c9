"""Every way of using a trained model gives the same answers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hyperjax as hj
from hyperjax.cli import main
from hyperjax.testing import assert_close
from tests.data.formats import examples, write_folder
from tests.training import runs

NAMES = ("ant", "bee", "c<at> 猫", "dog", "eel", "fox", "gnu")
STORED = Path(__file__).parent / "stored"
WITHOUT_HYPERJAX = """
import json, sys
sys.modules["hyperjax"] = sys.modules["flax"] = None
import jax, numpy as np
from PIL import Image
model = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
images = np.stack([Image.open(path) for path in sys.argv[2:]])
print(json.dumps(np.concatenate([model.call(part) for part in np.split(images, [1])]).tolist()))
"""


def output(capsys, *command):
    assert main([str(word) for word in command]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "model",
    [
        {"model.name": "vphm18", "model.width": 6, "model.blocks": (1,)},
        {"model.name": "qcn", "model.width": 4, "dtype": "bfloat16"},
    ],
    ids=["resnet", "capsules_in_bfloat16"],
)
@pytest.mark.slow
def test_predict_load_export_and_eval_agree_on_every_image(model, tmp_path, capsys):
    for split, count in (("train", 70), ("test", 37)):
        write_folder(tmp_path / "data" / split, *examples(count, (10, 12, 3), 7, count), NAMES)
    overrides = model | {"epochs": 3, "batch_size": 8, "data.normalise": True}
    hj.train("quickstart", tmp_path / "data", workdir=tmp_path / "run", overrides=overrides)
    workdir, tolerance = f"--workdir={tmp_path / 'run'}", 0.03 if "dtype" in model else 1e-4

    lines = output(capsys, "predict", workdir, tmp_path / "data" / "test", "--json", "--top=7")
    predicted = [json.loads(line) for line in lines.splitlines()]
    files = [line["file"] for line in predicted]
    by_name = [{guess["class"]: guess["score"] for guess in line["top"]} for line in predicted]
    scores = np.array([[guesses[name] for name in NAMES] for guesses in by_name])
    assert scores.shape == (37, 7)

    trained = hj.load(tmp_path / "run")
    assert trained.predict(files) == [line["class"] for line in predicted]
    evaluation = trained.evaluate()
    assert_close(scores, evaluation.scores, tolerance)

    output(capsys, "export", workdir, "--output", tmp_path / "model")
    command = [sys.executable, "-c", WITHOUT_HYPERJAX, tmp_path / "model", *files]
    assert_close(np.array(json.loads(subprocess.check_output(command))), scores, tolerance)
    assert json.loads((tmp_path / "model.json").read_text())["class_names"] == list(NAMES)

    truth = np.array([NAMES.index(Path(file).parent.name) for file in files])
    rivals = np.sum(evaluation.scores > evaluation.scores[np.arange(37), truth][:, None], 1)
    scored = json.loads(output(capsys, "eval", workdir, "--json"))
    assert scored["examples"] == 37
    assert (scored["accuracy"], scored["top5_accuracy"]) == (
        (rivals < 1).mean(),
        (rivals < 5).mean(),
    )
    assert scored["classes"]["ant"] == {"examples": 6, "accuracy": (rivals[truth == 0] < 1).mean()}
    assert NAMES[2] in output(capsys, "eval", workdir)
    assert files[0] in output(capsys, "predict", workdir, files[0])


def test_tensorboard_reads_the_losses(unbroken):
    events = EventAccumulator(str(unbroken)).Reload().Scalars("train_loss")
    logged = runs.metrics(unbroken)
    assert [event.step for event in events] == [5, 10, 15, 20]
    assert [event.value for event in events] == pytest.approx([e["train_loss"] for e in logged])


def dark_and_light():
    """The data of the stored runs."""
    light = np.arange(40) % 2
    images = np.arange(40 * 144).reshape(40, 12, 12) * 37 % 56 + 200 * light[:, None, None]
    return {"x": images.astype(np.uint8), "y": np.array(["dark", "light"])[light]}


@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_work_folder_opens_scores_and_resumes(stored, tmp_path):
    """These folders are as releases wrote them. Add one for a new format; never change one."""
    config = json.loads((stored / "run.json").read_text())["config"]
    result = json.loads((stored / "result.json").read_text())
    assert hj.load(stored).predict(dark_and_light()["x"][:2]) == ["dark", "light"]

    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / str(runs.saved_steps(stored)[-1]))
    (tmp_path / "result.json").unlink()
    resumed = hj.train(config, dark_and_light(), workdir=tmp_path)
    assert resumed.history[0] == hj.load(stored).history[0]
    # This data repeats itself, and formats 1 and 2 put the copies in the test split.
    assert_close(resumed.result.get("whole_split", resumed.result)["loss"], result["loss"])
    assert_close(runs.last_state(tmp_path)["variables"], runs.last_state(stored)["variables"])

"""The manual's way from a file to an ONNX graph's input is that of `predict`."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from hyperjax import data
from hyperjax.testing import assert_close
from tests.export import subjects

MANUAL = (Path(__file__).parents[2] / "docs" / "trained-models.md").read_text("utf-8")
CODE = re.search(r"(?s)#### Serving.*?```python\n(.*?)```", MANUAL)[1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    kinds = ["RGB.jpg", "L.jpg", "CMYK.jpg", "RGBA.png", "LA.png", "P.png", "1.png", "RGB.webp"]
    for index in range(48):
        mode, suffix = kinds[index % 8].split(".")
        size = (20, 20) if index < 8 else random.integers(5, 90, 2)
        image = Image.fromarray(random.integers(256, size=(*size, 4), dtype=np.uint8))
        tags = Image.Exif()
        tags[274] = 1 + index // 6  # The orientation.
        image.convert(mode).save(folder / f"{index}.{suffix}", exif=tags)
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    "preprocessing",
    [
        data.Preprocessing(20, 20, 3),
        data.Preprocessing(13, 22, 1),
        data.Preprocessing(20, 20, 3, crop_fraction=0.875, interpolation="bicubic"),
        data.Preprocessing(20, 20, 1, content_size=(11, 15), crop_fraction=0.9),
    ],
)
def test_it_gives_the_very_pixels(files, preprocessing):
    exec(CODE, names := {})
    stored = json.loads(json.dumps(dataclasses.asdict(preprocessing)))
    served = [names["read_image"](file, stored) for file in files]
    np.testing.assert_array_equal(served, data.read_images(files, preprocessing))


@pytest.mark.slow
def test_it_gives_predicts_scores_without_jax(files, tmp_path):
    trained = subjects.trained("qcn")
    trained.export(model := tmp_path / "model.onnx")
    use = "print(scores(sys.argv[1], sys.argv[2:]).tolist()); assert 'jax' not in sys.modules"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import sys\n{CODE}\n{use}", model, *files]
    )
    assert_close(np.float32(json.loads(printed)), trained.scores(files))
    graph = json.loads(
        onnxruntime.InferenceSession(model).get_modelmeta().custom_metadata_map["graph"]
    )
    assert graph["does"] == ["divides by 255", "subtracts mean and divides by std"]
    assert "resize" in graph["leaves_to_you"][-1]

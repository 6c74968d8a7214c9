"""Recordings, and series of different lengths."""

import numpy as np
import pytest
import soundfile

from hyperjax import data
from hyperjax.data import Options
from tests.data.refusals import refused
from tests.tasks.problems import tones


def record(folder, rate=8000):
    """Class folders of WAV and FLAC files, and each file's samples."""
    samples, random = {}, np.random.default_rng(0)
    for index in range(12):
        path = folder / ("no", "yes")[index % 2] / f"{index}.{('wav', 'FLAC', 'WAV')[index % 3]}"
        path.parent.mkdir(exist_ok=True)
        whole = random.integers(-(2**15), 2**15, (50 + 20 * index, 2), np.int16)
        soundfile.write(path, whole, rate)
        samples[str(path)] = whole / 2**15
    return samples


@pytest.mark.parametrize("stream", [False, True])
def test_a_folder_of_recordings_needs_no_key(tmp_path, stream):
    samples = record(tmp_path)
    dataset = data.open_dataset(tmp_path, Options(stream=stream))
    geometry, train = dataset.preprocessing, dataset.train
    assert (geometry.shape, geometry.sample_rate, geometry.buckets) == (
        (270, 2),
        8000,
        (68, 135, 270),
    )
    (batch,) = train.batches(np.arange(len(train))[None])
    for index, (series, steps) in enumerate(zip(batch, train.lengths, strict=True)):
        np.testing.assert_array_equal(series[:steps], samples[train.name(index)])
    for read, expected in zip(
        data.read_images(list(samples), geometry), samples.values(), strict=True
    ):
        np.testing.assert_array_equal(read, expected)
    assert len(data.find_inputs(str(tmp_path), geometry)) == 12


def test_so_does_a_table_of_them(tmp_path):
    rows = [f"{path},{index % 2}" for index, path in enumerate(record(tmp_path))]
    (tmp_path / "table.csv").write_text("\n".join(["file,class", *rows]))
    assert data.open_dataset(tmp_path / "table.csv").preprocessing.sample_rate == 8000


def test_mixed_sample_rates_are_refused(tmp_path):
    record(tmp_path)
    geometry, odd = data.open_dataset(tmp_path).preprocessing, tmp_path / "no" / "odd.wav"
    soundfile.write(odd, np.zeros((60, 2)), 16000)
    with refused("odd.wav", "16,000", "8,000"):
        data.open_dataset(tmp_path)
    with refused("16,000", "8,000"):
        data.read_images([odd], geometry)
    with refused("sound"):
        data.read_images([odd], data.Preprocessing(8, 8, 1))
    odd.unlink()
    record(tmp_path, 16000)
    with refused("16,000", "8,000"):
        data.open_evaluation(tmp_path, ["no", "yes"], geometry)


@pytest.mark.parametrize("content", [b"", b"RIFF and no more"])
def test_a_damaged_recording_is_named(tmp_path, content):
    record(tmp_path)
    (tmp_path / "no" / "bad.wav").write_bytes(content)
    with refused("bad.wav", "skip_corrupt"):
        data.open_dataset(tmp_path)


def test_a_key_for_images_is_refused_for_recordings(tmp_path):
    record(tmp_path)
    with refused("flip"):
        data.open_dataset(tmp_path, Options(flip=0.5))


@pytest.mark.parametrize("layout", ["NTC", "NCT"])
def test_the_statistics_of_a_list_are_those_of_its_steps_alone(layout):
    arrays = tones()
    given = [series + 3 if layout == "NTC" else series.T + 3 for series in arrays["x"]]
    options = Options(layout=layout, dtype="float32", normalise=True)
    dataset = data.open_dataset(arrays | {"x": given}, options)
    steps = np.concatenate([arrays["x"][row] + 3 for row in dataset.train.examples.rows])
    np.testing.assert_allclose(dataset.preprocessing.mean, steps.mean(0), rtol=1e-5)
    np.testing.assert_allclose(dataset.preprocessing.std, steps.std(0), rtol=1e-5)
    assert dataset.preprocessing.bucket([1, 12, 13, 90, 91]).tolist() == [12, 12, 23, 90, 180]


def test_a_list_needs_its_layout_and_one_number_of_channels():
    with refused("layout=NTC"):
        data.open_dataset(tones())
    with refused("channels"):
        data.open_dataset(tones(), Options(layout="NCT", dtype="float32"))
    with refused("one length"):
        options = Options(layout="NTC", dtype="float32")
        data.open_dataset({"x": tones()["x"]}, options, targets=data.Targets("reconstruction"))

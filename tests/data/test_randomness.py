"""Orders, streams, augmentation and generated images."""

import itertools
import threading

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats

from hyperjax.data import Options, augment, epoch_order, open_dataset, open_evaluation
from hyperjax.errors import UserError
from tests.data.formats import as_arrays, examples, pixels_of, write_folder

KEYS = jax.random.split(jax.random.key(0), 400)
IMAGE = np.random.default_rng(0).uniform(0.1, 1, (9, 7, 2)).astype(np.float32)


def augmented(image=IMAGE, keys=KEYS, **settings):
    pixels = np.broadcast_to(image, (len(keys), *image.shape))
    return np.asarray(jax.jit(augment, static_argnums=2)(keys, pixels, Options(**settings)))


def test_orders_are_permutations_that_no_two_seeds_or_epochs_share():
    cases = list(itertools.product([0, 1, 2, -1, 2**32, 2**32 + 1], range(4)))
    orders = [tuple(epoch_order(50, *case)) for case in cases]
    assert len(set(orders)) == len(cases)
    assert {tuple(sorted(order)) for order in orders} == {tuple(range(50))}
    assert orders == [tuple(epoch_order(50, *case)) for case in cases]


def test_no_augmentation_adds_no_operation():
    assert not jax.make_jaxpr(lambda k, x: augment(k, x, Options()))(KEYS[:1], IMAGE[None]).eqns


def test_pad_crop_gives_every_shift_and_nothing_else():
    padded = np.pad(IMAGE, ((2, 2), (2, 2), (0, 0)))
    shifts = {padded[y : y + 9, x : x + 7].tobytes() for y in range(5) for x in range(5)}
    assert {image.tobytes() for image in augmented(pad_crop=2)} == shifts


def test_flips_are_horizontal_and_as_frequent_as_asked():
    images = augmented(flip=0.3)
    flipped, same = ((images == x).all((1, 2, 3)) for x in (IMAGE[:, ::-1], IMAGE))
    assert (flipped ^ same).all()
    assert flipped.mean() == pytest.approx(0.3, abs=0.07)


def test_rotations_are_about_the_centre_and_fill_their_range():
    ramp = np.broadcast_to(np.linspace(0, 1, 7, dtype=np.float32), (9, 7))
    image = np.dstack([ramp, IMAGE[..., 0]])
    turned = augmented(image, rotation=30)
    ramps = turned[..., 0]
    angles = np.rad2deg(
        np.arctan2(ramps[:, 3, 3] - ramps[:, 5, 3], ramps[:, 4, 4] - ramps[:, 4, 2])
    )
    assert -30.01 < angles.min() < -28 and 28 < angles.max() < 30.01
    for result, angle in zip(turned[:5], angles[:5], strict=True):
        expected = ndimage.rotate(image, angle, reshape=False, order=1, mode="grid-constant")
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_a_squeeze_narrows_about_the_centre_and_fills_its_range():
    ramp = np.broadcast_to(np.arange(7, dtype=np.float32), (9, 7))
    image = np.dstack([ramp, IMAGE[..., 0]])
    squeezed = augmented(image, squeeze=0.4)
    widths = 1 / (squeezed[:, 4, 4, 0] - 3)
    assert stats.kstest(widths, stats.uniform(0.6, 0.4).cdf).pvalue > 0.01
    for result, width in zip(squeezed[:5], widths[:5], strict=True):
        scales, offset = [1, 1 / width, 1], [0, 3 - 3 / width, 0]
        expected = ndimage.affine_transform(
            image, np.diag(scales), offset, order=1, mode="grid-constant"
        )
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_erase_gives_every_whole_square_and_nothing_else():
    expected = set()
    for y, x in np.ndindex(6, 4):
        image = IMAGE.copy()
        image[y : y + 4, x : x + 4] = 0
        expected.add(image.tobytes())
    assert {image.tobytes() for image in augmented(erase=4)} == expected


def test_normal_amounts_have_their_limits_at_three_deviations():
    y, x = np.mgrid[:31, :31].astype(np.float32)
    moved = augmented(np.dstack([y, x]), pad_crop=9, rotation=30, squeeze=0.3, amounts="normal")
    centre = moved[:, 15, 15]
    down, right = moved[:, 16, 15] - centre, moved[:, 15, 16] - centre
    angles = np.rad2deg(np.arctan2(down[:, 1], down[:, 0]))
    lost = 1 - 1 / np.linalg.norm(right, axis=1)
    assert stats.kstest(angles, stats.truncnorm(-3, 3, scale=10).cdf).pvalue > 0.01
    assert stats.kstest(lost, stats.truncnorm(0, 3, scale=0.1).cdf).pvalue > 0.01
    assert centre.std(0) == pytest.approx([9.5 / 3] * 2, abs=0.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"erase": 8}, "less than the images' side, 8; got 8"),
        ({"erase": 2, "dtype": "float32"}, "erase cannot apply"),
        ({"squeeze": 0.1, "layout": "NTC"}, "squeeze cannot apply"),
        ({"squeeze": 1}, "below 1"),
        ({"amounts": "gauss"}, "uniform or normal"),
    ],
)
def test_an_augmentation_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        open_dataset(as_arrays({"train": examples(30, (8, 12))}), Options(**settings))


@pytest.mark.parametrize(("limit", "count"), [(5, 5), (99, 12)])
def test_a_test_limit_keeps_the_first_images_and_says_so(limit, count):
    images, labels = test = examples(12, (8, 8, 1))
    arrays = as_arrays({"train": examples(30, (8, 8, 1)), "test": test})
    split = open_dataset(arrays, Options(test_limit=limit)).test
    np.testing.assert_array_equal(split.images, images[:count])
    np.testing.assert_array_equal(split.labels, labels[:count])
    assert split.description.startswith("the first 5 images of") == (limit == 5)


def test_an_example_is_augmented_by_its_own_key_alone():
    settings = {"pad_crop": 2, "flip": 0.5, "rotation": 10, "squeeze": 0.2, "erase": 2}
    whole, part = augmented(keys=KEYS[:8], **settings), augmented(keys=KEYS[5:8], **settings)
    np.testing.assert_allclose(whole[5:], part, atol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), *examples(60, (20, 24, 3)))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("shape", [(5, 7), (2, 70), (0, 4), (3, 0)])
def test_a_stream_gives_the_batches_that_memory_does(folder, workers, shape):
    loaded = open_dataset(folder).train
    stream = open_dataset(folder, Options(stream=True, workers=workers)).train
    rows = np.random.default_rng(0).integers(len(loaded), size=shape)
    assert stream.images is None
    for split in (loaded, stream):
        for batch, row in zip(split.batches(rows, seed=3), rows, strict=True):
            np.testing.assert_array_equal(batch, loaded.images[row], strict=True)


def test_data_that_does_not_fit_streams_by_itself(folder, monkeypatch):
    monkeypatch.setattr("hyperjax.data.loader.host_memory", lambda: 2**31)
    assert open_dataset(folder, Options(image_size=3000)).train.images is None


def test_a_stream_reads_only_a_little_ahead_and_ends_its_threads(folder, monkeypatch):
    stream = open_dataset(folder, Options(stream=True, workers=2)).train
    opened, real_open, before = [], Image.open, set(threading.enumerate())
    monkeypatch.setattr(Image, "open", lambda *a, **k: opened.append(a) or real_open(*a, **k))
    batches = stream.batches(np.zeros((1000, 8), int))
    next(batches)
    batches.close()
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert 8 <= len(opened) <= 6 * 8


@pytest.mark.parametrize("in_memory", [False, True])
def test_random_crops_depend_on_the_seed_and_the_example_alone(folder, in_memory):
    source = as_arrays({"train": examples(60, (20, 24, 3))}) if in_memory else folder
    dataset = open_dataset(source, Options(resized_crop=True, image_size=8))
    plain = open_dataset(source, Options(image_size=8))
    rows = epoch_order(len(dataset.train), 0, 0)[:24].reshape(4, 6)

    def read(rows, seed, split=dataset.train):
        return np.stack(list(split.batches(rows, seed)))

    whole = read(rows, 7)
    np.testing.assert_array_equal(read(rows[2:], 7), whole[2:])
    np.testing.assert_array_equal(np.hstack([read(r, 7) for r in np.hsplit(rows, 2)]), whole)
    assert (read(rows, 8) != whole).any((2, 3, 4)).all()
    np.testing.assert_array_equal(read(rows, None), plain.train.images[rows])
    np.testing.assert_array_equal(read([[0, 1]], 7, dataset.test)[0], plain.test.images[:2])


def test_random_crops_cover_the_usual_areas_and_aspects():
    y, x = np.mgrid[:256, :256].astype(np.uint8)
    arrays = {
        "x": np.broadcast_to(np.dstack([y, x, x]), (400, 256, 256, 3)),
        "y": np.arange(400) % 2,
    }
    train = open_dataset(arrays, Options(resized_crop=True, image_size=16)).train
    crops = next(train.batches(np.arange(len(train))[None], seed=0)).astype(float)
    # Twelve of a crop's sixteen pixels lie between these two, which its border does not blur.
    height, width, _ = (crops[:, 14, 14] - crops[:, 2, 2]).T * 16 / 12
    area, aspect = height * width / 256**2, width / height
    assert 0.075 < area.min() < 0.1 and 0.9 < area.max() < 1.01
    assert 0.73 < aspect.min() < 0.77 and 1.3 < aspect.max() < 1.37


def test_generated_images_are_seeded_labelled_and_the_same_by_every_route(caplog):
    plain = open_dataset("sample", Options(canvas=40))
    test = open_dataset("sample", Options(canvas=40, test_source="affine:")).test
    assert "generated" in test.description
    assert "not the real affNIST" in caplog.text
    np.testing.assert_array_equal(test.labels, plain.test.labels)
    for seed in (0, 1):
        options = Options(split_seed=seed, stream=True)
        again = open_evaluation("affine:sample", plain.class_names, plain.preprocessing, options)
        same = (next(again.batches([range(50)])) == test.images[:50]).all((1, 2, 3))
        assert same.tolist() == [seed == 0] * 50


def test_generated_transforms_keep_all_the_ink_and_fill_their_ranges():
    marks = np.zeros((28, 28, 3), np.uint8)
    for channel, (row, column) in enumerate([(4, 4), (20, 4), (4, 20)]):
        marks[row : row + 4, column : column + 4, channel] = 255
    arrays = as_arrays({"train": examples(6, (28, 28, 3)), "test": ([marks] * 200, [0] * 200)})
    images = pixels_of(open_dataset(arrays, Options(canvas=40, test_source="affine:")).test)
    ink = images.sum((1, 2))
    centres = np.einsum("nyxc,iyx->nic", images, np.mgrid[:40, :40]) / ink[:, None]
    matrices = (centres[..., 1:] - centres[..., :1]) / 16
    growth = np.linalg.det(matrices)
    np.testing.assert_allclose(ink / (16 * 255), growth[:, None].repeat(3, 1), rtol=0.08)
    assert 0.63 < growth.min() < 0.75 and 1.3 < growth.max() < 1.45
    turn = np.rad2deg(np.arctan2(-matrices[:, 0, 1], matrices[:, 0, 0]))
    assert -20.5 < turn.min() < -18 and 18 < turn.max() < 20.5
    assert np.ptp(centres[..., 0], axis=0).min() > 18

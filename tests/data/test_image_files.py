"""An image gives the same pixels however it was saved."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from hyperjax.data import (
    Options,
    Preprocessing,
    find_images,
    open_dataset,
    open_evaluation,
    read_images,
)
from tests.data.formats import examples, pixels_of, write_folder, write_image
from tests.data.refusals import refused

RGB = examples(2, (12, 10, 3), classes=2)[0][1]
GREY = RGB[..., 0]
GREY_AS_RGB = np.dstack([GREY] * 3)
AS_IT_IS = Preprocessing(12, 10, 3)


def png_bytes(width, height, depth, colour_type, rows):
    def chunk(kind, content):
        body = kind + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")
    )


def with_palette(pixels):
    colours, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(np.uint8(indices).reshape(pixels.shape[:2]))
    image.putpalette(colours.tobytes())
    return image


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


CMYK = Image.frombytes("CMYK", (10, 12), np.dstack([255 - RGB, 0 * GREY]).tobytes())
FORMS = {
    **{f"a.{kind}": (RGB, RGB) for kind in ("png", "PNG", "bmp", "Tif", "ppm", "tga", "jp2")},
    "a photo 写真 фото.png": (RGB, RGB),
    "opaque alpha.png": (np.dstack([RGB, np.full_like(GREY, 255)]), RGB),
    "palette.png": (with_palette(RGB), RGB),
    "palette.gif": (with_palette(RGB), RGB),
    "cmyk.tiff": (CMYK, RGB),
    "grey.png": (GREY, GREY_AS_RGB),
    "grey alpha.png": (np.dstack([GREY, np.full_like(GREY, 255)]), GREY_AS_RGB),
    "bilevel.png": (GREY > 225, np.uint8(255) * (GREY_AS_RGB > 225)),
    **{f"16 bits.{kind}": (np.uint16(GREY) * 257, GREY_AS_RGB) for kind in ("png", "tif", "pgm")},
    "float.tif": (np.float32(GREY / 255), GREY_AS_RGB),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_pixels(tmp_path, name):
    saved, expected = FORMS[name]
    path = write_image(tmp_path / name, saved)
    assert find_images([tmp_path]) == [path]
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_images([path, image], AS_IT_IS), [expected] * 2)


def test_16_bit_colour(tmp_path):
    rows = (np.uint16(RGB) * 257).astype(">u2")
    (tmp_path / "deep.png").write_bytes(png_bytes(10, 12, 16, 2, rows))
    np.testing.assert_array_equal(read_images([tmp_path / "deep.png"], AS_IT_IS)[0], RGB)


def deep_colour_bytes(kind, pixels):
    height, width, _ = pixels.shape
    if kind == "png":
        return png_bytes(width, height, 16, 2, pixels.astype(">u2"))
    if kind == "ppm":
        return b"P6 %d %d 65535\n" % (width, height) + pixels.astype(">u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 262: 2, 273: 8, 277: 3, 279: pixels.nbytes}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + pixels.nbytes)
    return header + pixels.astype("<u2").tobytes() + b"\7\0" + directory + bytes(4)


@pytest.mark.parametrize("kind", ["png", "ppm", "tif"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_colour_is_read_by_its_top_bits_or_refused(tmp_path, kind, bits):
    for name in ("a/0", "a/1", "b/0", "b/1"):
        write_image(tmp_path / f"{name}.{kind}", RGB // 16)
    write_image(tmp_path / "a" / f"grey.{kind}", np.uint16(RGB[..., 0]) * 4)
    open_dataset(tmp_path)
    deep = tmp_path / "b" / f"deep.{kind}"
    deep.write_bytes(deep_colour_bytes(kind, np.uint16(RGB) * 257 >> 16 - bits))
    for options in (Options(dtype="float32"), Options(pixel_range=(0, 2**bits - 1))):
        with refused(deep, "top 8 bits"):
            open_dataset(tmp_path, options)
    if bits == 16:
        preprocessing = open_dataset(tmp_path).preprocessing
        np.testing.assert_array_equal(read_images([deep], preprocessing), [RGB])
        return
    for read in (
        lambda: open_dataset(tmp_path),
        lambda: open_evaluation(tmp_path, "ab", AS_IT_IS),
        lambda: read_images([deep], AS_IT_IS),
    ):
        with refused(deep, "top 8 bits", ".npy"):
            read()


@pytest.mark.parametrize(
    ("name", "mode"), [("a.JPEG", "RGB"), ("a.jpg", "CMYK"), ("a.webp", "RGB"), ("a.avif", "RGB")]
)
def test_lossy_formats_come_close(tmp_path, name, mode):
    path = write_image(tmp_path / name, Image.new("RGB", (10, 12), (200, 90, 30)).convert(mode))
    assert np.abs(read_images([path], AS_IT_IS) - np.array([200, 90, 30])).max() <= 3


def test_the_content_decides_the_format(tmp_path):
    path = write_image(tmp_path / "really a png.jpg", RGB, format="PNG")
    np.testing.assert_array_equal(read_images([path], AS_IT_IS)[0], RGB)


def test_transparent_parts_are_white_whatever_they_hide(tmp_path):
    alpha = np.random.default_rng(0).choice(np.uint8([0, 128, 255]), (12, 10, 1))
    rgba = np.dstack([RGB // 2, alpha])
    expected = RGB // 2 * (alpha / 255) + (255 - alpha)
    file = write_image(tmp_path / "a.png", rgba)
    from_array = read_images([rgba], AS_IT_IS, Options(alpha=True))
    for image in (*read_images([file, Image.fromarray(rgba)], AS_IT_IS), *from_array):
        np.testing.assert_allclose(image, expected, atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("value", "stored"),
    [
        *[(2, RGB[:, ::-1]), (3, np.rot90(RGB, 2)), (4, RGB[::-1]), (5, RGB.swapaxes(0, 1))],
        *[(6, np.rot90(RGB)), (7, np.rot90(RGB, 2).swapaxes(0, 1)), (8, np.rot90(RGB, -1))],
    ],
)
def test_exif_rotation_is_applied(tmp_path, value, stored, suffix):
    path = write_image(tmp_path / f"a.{suffix}", stored, exif=orientation(value))
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_images([path, image], AS_IT_IS), [RGB] * 2)


@pytest.mark.filterwarnings("error", "ignore:Metadata Warning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("tag", ["XResolution", "YResolution", "Make", "YCbCrPositioning"])
def test_a_tag_of_an_odd_type_does_not_spoil_a_rotated_photo(tmp_path, suffix, tag):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    byte, text, short, undefined, single = 1, 2, 3, 7, 11
    odd = [(text, 3, b"72"), (text, 2, b"1"), (byte, 1, b"H"), (undefined, 4, b"dpi")]
    odd += [(short, 2, b"H\0H"), (single, 1, struct.pack("<f", -0.5))]
    for index, entry in enumerate(odd):
        tags = {"Orientation": (short, 1, b"\6"), "ResolutionUnit": (short, 1, b"\2"), tag: entry}
        entries = sorted((ExifTags.Base[name], *fields) for name, fields in tags.items())
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries))
        exif += b"".join(struct.pack("<HHI4s", *fields) for fields in entries) + bytes(4)
        path = tmp_path / "ab"[index % 2] / f"{index}.{suffix}"
        # Pillow cannot open a JPEG whose only resolution is one character.
        write_image(path, np.rot90(upright), exif=exif, lossless=True, dpi=(72, 72))
    dataset = open_dataset(tmp_path)
    for split in (dataset.train, dataset.validation, dataset.test):
        np.testing.assert_allclose(split.images, [upright] * 2, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_tags_that_cannot_be_read_leave_a_picture_as_it_is(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", 0 * RGB + 90, exif=b"Exif\0\0no tags at all")
    np.testing.assert_array_equal(read_images([path], AS_IT_IS)[0], 0 * RGB + 90)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".gif"])
def test_a_large_photo_within_the_limit_is_read(tmp_path, monkeypatch, suffix):
    write_folder(tmp_path, *examples(12, (12, 10)), suffix=suffix)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # Pillow warns from here to twice this.
    assert open_dataset(tmp_path, Options(workers=4)).preprocessing.shape == (12, 10, 1)
    assert len(read_images(find_images(tmp_path), AS_IT_IS)) == 12


def test_the_size_is_that_of_upright_photos(tmp_path):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    for index in range(6):
        path = tmp_path / "ab"[index % 2] / f"{index}.jpg"
        write_image(path, np.rot90(upright), exif=orientation(6))
    np.testing.assert_allclose(open_dataset(tmp_path).test.images[0], upright, atol=2)


def test_a_grey_palette_leaves_a_grey_set_grey(tmp_path):
    write_folder(tmp_path, *examples(12, (12, 10)))
    write_image(tmp_path / "ant" / "z.gif", with_palette(GREY_AS_RGB))
    assert open_dataset(tmp_path).preprocessing.shape == (12, 10, 1)


def test_colour_becomes_grey_by_luma():
    grey = read_images([RGB], Preprocessing(12, 10, 1))[0, ..., 0]
    np.testing.assert_allclose(grey, RGB @ [0.299, 0.587, 0.114], atol=0.51)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "vast.png").write_bytes(png_bytes(20_000, 20_000, 8, 0, []))
    with refused("vast.png", "178,956,970 pixels"):
        read_images([tmp_path / "vast.png"], AS_IT_IS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"image_size": 9, "crop_fraction": 0.875}, {"canvas": 16}, {"channels": 1}]
)
def test_prediction_reads_images_just_as_the_test_split_does(tmp_path, settings, stream):
    for index, shape in enumerate([(12, 10, 3), (12, 10, 3), (40, 70, 3), (16, 16), (5, 7, 4)]):
        suffix = f"_{index}.{'jpg' if index == 2 else 'png'}"
        for split in ("train", "test"):
            write_folder(tmp_path / split, *examples(3, shape, seed=index), suffix=suffix)
    dataset = open_dataset(tmp_path, Options(**settings, stream=stream))
    paths = find_images(tmp_path / "test")
    assert list(map(str, paths)) == [dataset.test.name(i) for i in range(15)]
    arrays = [np.asarray(Image.open(path)) for path in paths]
    for given in (paths, arrays):
        got = read_images(given, dataset.preprocessing, Options(alpha=given is arrays))
        np.testing.assert_array_equal(got, pixels_of(dataset.test))


def test_a_batch_a_list_and_one_path_agree(tmp_path):
    for given in (RGB[None], RGB.transpose(2, 0, 1)[None] / 255, [RGB.transpose(2, 0, 1)]):
        np.testing.assert_array_equal(read_images(given, AS_IT_IS), [RGB])
    path = write_image(tmp_path / "a.png", RGB)
    np.testing.assert_array_equal(read_images(str(path), AS_IT_IS), [RGB])
    assert read_images([], AS_IT_IS).shape == (0, 12, 10, 3)


def test_one_colour_image_is_not_taken_for_a_batch_of_grey_ones():
    with refused("(12, 10, 3)", "ambiguous"):
        read_images(RGB, AS_IT_IS)


def test_finding_images_skips_junk_and_keeps_the_order_given(tmp_path):
    names = ["z.png", "a/b/c.png", "a/d.JPG", "a/._d.JPG", ".git/e.png", "__MACOSX/a/f.png"]
    paths = [write_image(tmp_path / name, RGB) for name in names]
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images([paths[0], tmp_path]) == [paths[0], paths[1], paths[2], paths[0]]


def test_nothing_to_find_is_refused(tmp_path):
    with refused(tmp_path, "no images"):
        find_images([tmp_path])
    with refused("absent.png", "does not exist"):
        find_images([tmp_path / "absent.png"])

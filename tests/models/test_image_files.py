"""Files as people have them give what transformers' own loader gives."""

import base64
import io
import pickle
import zlib

import pytest
from PIL import ExifTags, Image
from PIL import ImageFile as pil_files
from transformers.image_utils import load_image

from rollout.errors import InputError
from rollout.models.image_files import MAX_PIXELS, ImageFile
from tests.tiny_vision import picture

KINDS = {
    "jpg": ["RGB", "L", "CMYK"],
    "png": ["RGB", "L", "RGBA", "LA", "P", "1", "I;16"],
    "webp": ["RGB", "RGBA"],
    "tiff": ["RGB"],
}


def saved(path, mode="RGB", orientation=1):
    image, exif = picture(0).convert("L" if mode == "I;16" else "RGB").convert(mode), Image.Exif()
    if mode.endswith("A"):
        image.putalpha(picture(1).convert("L"))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif)
    return path


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(("suffix", "mode"), [(k, x) for k, modes in KINDS.items() for x in modes])
def test_each_form_of_a_file_gives_transformers_pixels(suffix, mode, orientation, tmp_path):
    path = saved(tmp_path / f"a picture é.{suffix}", mode, orientation)
    expected, data = load_image(str(path)), path.read_bytes()
    assert expected.size == ((24, 40) if orientation == 6 else (40, 24))
    url = f"data:image/{suffix};base64,{base64.b64encode(data).decode()}"
    forms = [path, f"file://{path}", data, {"bytes": None, "path": path.name}, url]
    with Image.open(path) as opened:
        files = [
            ImageFile.of(x, tmp_path, row) for x in [*forms, opened] for row in (None, "row 1")
        ]
        files += [pickle.loads(pickle.dumps(files[1])), ImageFile.of(files[0].data_url())]
        for file in files:
            assert file.size == expected.size
            assert file.open().tobytes() == expected.tobytes()


@pytest.mark.parametrize("where", [None, "row 1"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_file_that_is_cut_off_is_refused_at_once(suffix, where, tmp_path):
    picture(0, (400, 300)).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=f"the image {path} cannot be read"):
        ImageFile.of(path, where=where)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [9_000, 10_000, 50_000])
def test_too_many_pixels_are_refused_before_any_is_decoded(side, monkeypatch):
    picture(0).save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = side.to_bytes(4) * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    monkeypatch.setattr(pil_files.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    assert side**2 > MAX_PIXELS
    with pytest.raises(InputError, match=f"{side**2:,} pixels|{side**2} pixels"):
        ImageFile.of(bytes(data))


def test_a_datasets_file_is_read_again_and_must_not_change(tmp_path):
    file = ImageFile.of(saved(tmp_path / "a.png"), where="data.jsonl, line 3")
    picture(5).save(tmp_path / "a.png")
    with pytest.raises(
        InputError, match=r"line 3: the image .*a.png cannot be read: it has changed"
    ):
        file.open()


def test_a_url_is_refused():
    with pytest.raises(InputError, match="is a URL, and nothing is fetched"):
        ImageFile.of({"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}})


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({"max_pixels": 240}, (20, 12)),
        ({"min_pixels": 3840.0, "max_pixels": None}, (80, 48)),
        ({"resized_width": 28, "resized_height": 56, "max_pixels": 240}, (28, 56)),
        ({"min_pixels": 4, "max_pixels": 960}, (40, 24)),
    ],
)
@pytest.mark.parametrize("where", [None, "row 1"])
def test_an_image_has_the_size_that_verls_keys_ask_for(keys, size, where, tmp_path):
    path = saved(tmp_path / "a.png")
    file = ImageFile.of({"type": "image", "image": path, **keys}, where=where)
    expected = load_image(str(path)).resize(size)
    assert (file.size, file.open().tobytes()) == (size, expected.tobytes())
    assert (file == ImageFile.of(path)) == (size == (40, 24))
    assert pickle.loads(pickle.dumps(file)) == file == ImageFile.of(file.data())


@pytest.mark.parametrize(
    "keys",
    [
        {"max_pixels": "many"},
        {"max_pixels": 0},
        {"min_pixels": 10**12},
        {"resized_width": 28},
        {"resized_width": 10**5, "resized_height": 10**5},
    ],
)
def test_a_size_that_cannot_be_is_refused(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        ImageFile.of({"image": picture(0), **keys})

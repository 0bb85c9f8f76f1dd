import base64
import io
import json
import struct
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from loraworks import DataError, Spec
from loraworks.data.images.buckets import ImageCrop, bucket_sizes
from loraworks.data.images.prepare import PreparedImages, TrainingImage, prepare_images
from loraworks.tasks.diffusion.settings import with_image_defaults
from tests.support import tiny_diffusion


def read(path, **settings):
    spec = Spec.parse({"base_model": "any", "dataset_path": str(path), "eval_fraction": 0} | settings)
    return prepare_images(spec, 32, 4, {})


def captions(path, **settings):
    return {picture.name: picture.caption for picture in read(path, **settings).train}


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


PNG = encoded(tiny_diffusion.shape())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_upright_before_its_size_is_read(tmp_path, kind, orientation):
    stored, exif = Image.new("RGB", (256, 64), "white"), Image.Exif()
    stored.paste("red", (0, 0, 128, 32))
    exif[0x0112] = orientation
    write(tmp_path, {"a.jpg": encoded(stored, kind, exif=exif)})
    shown = ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg"))
    (picture,) = read(tmp_path, instance_prompt="a").train
    assert picture.crop.original == shown.size
    assert picture.crop.bucket == (shown.width // 4, shown.height // 4)
    assert np.abs(np.array(picture.pixels(), float) - np.array(shown.reduce(4))).mean() < 6


def _palette():
    picture = Image.new("P", (32, 32), 0)
    picture.putpalette([0, 0, 0])
    return encoded(picture, transparency=0)


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (encoded(Image.new("RGBA", (32, 32), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("RGBA", (32, 32), (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (encoded(Image.new("LA", (32, 32), (0, 0))), (255, 255, 255)),
        (_palette(), (255, 255, 255)),
        (encoded(Image.new("CMYK", (32, 32), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (encoded(Image.fromarray(np.full((32, 32), 16384, np.uint16))), (64, 64, 64)),
        (encoded(Image.new("1", (32, 32), 1)), (255, 255, 255)),
        (encoded(Image.new("RGB", (32, 32), (9, 99, 199)), icc_profile=b"broken"), (9, 99, 199)),
    ],
    ids=["clear", "half clear", "clear grey", "clear palette", "CMYK", "16-bit", "1-bit", "bad profile"],
)
def test_every_mode_becomes_what_a_viewer_shows_on_white(tmp_path, content, colour):
    (picture,) = read(write(tmp_path, {"a.png": content}), instance_prompt="a").train
    assert picture.pixels().getpixel((16, 16)) == pytest.approx(colour, abs=2)


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    write(tmp_path, {"a.png": encoded(Image.new("RGB", (32, 32), "red"), icc_profile=swapped)})
    (picture,) = read(tmp_path, instance_prompt="a").train
    assert picture.pixels().getpixel((0, 0)) == pytest.approx((0, 0, 255), abs=3)


def test_a_zip_from_a_mac_reads_as_its_folder(tmp_path):
    accented = unicodedata.normalize("NFD", "café")
    files = {
        f"{accented}.PNG": PNG,
        "café.TXT": "\ufeffun café\r\n",
        "猫.JPG": encoded(tiny_diffusion.shape(), "JPEG"),
    }
    files |= {"猫.txt": "a cat".encode("utf-16"), ".DS_Store": "x", "Thumbs.db": "x", "__MACOSX/._a.png": "x"}
    folder = write(tmp_path / "pets", files)
    tiny_diffusion.zipped(folder, tmp_path / "a.zip")
    content = bytearray((tmp_path / "a.zip").read_bytes())
    for info in zipfile.ZipFile(tmp_path / "a.zip").infolist():
        content[info.header_offset + 7] = 0
    at = 0
    while (at := content.find(b"PK\x01\x02", at + 1)) > 0:
        content[at + 9] = 0  # which said that the name is UTF-8
    (tmp_path / "a.zip").write_bytes(content)
    assert captions(tmp_path / "a.zip") == captions(folder) == {"café.PNG": "un café", "猫.JPG": "a cat"}
    assert read(tmp_path / "a.zip").fingerprint == read(folder).fingerprint
    assert read(folder).readers[0].stats.notes == []


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        ({"a.txt": "one", "b.png.txt": "two\nlines"}, {}, ["one", "two lines"]),
        ({"a.txt": "one", "b.txt": " "}, {"instance_prompt": "any"}, ["one", "any"]),
        ({"metadata.csv": 'file_name;text\r\na.png;"x; y"\r\n./B.png;007\r\n'}, {}, ["x; y", "007"]),
        (
            {"metadata.jsonl": '{"file_name": "b.png", "said": "2"}\n{"file_name": "a.png", "said": "1"}'},
            {"columns": {"text": "said"}},
            ["1", "2"],
        ),
        ({"a.txt": "an SKS toy", "b.txt": "tasks"}, {"trigger_word": "sks"}, ["an SKS toy", "sks, tasks"]),
        ({}, {"trigger_word": "sks"}, ["sks", "sks"]),
    ],
)
def test_captions(tmp_path, files, settings, expected):
    write(tmp_path / "inner", {"a.png": PNG, "b.png": PNG} | files)
    assert list(captions(tmp_path, **settings).values()) == expected


def test_folder_names_give_repeats_and_a_caption(tmp_path):
    data = read(write(tmp_path, {f"img/{n}/a.png": PNG for n in ("10_sks toy", "0_off", "2_toy/deep")}))
    assert [(each.repeats, each.caption) for each in data.train] == [(10, "sks toy"), (2, "toy")]
    assert read(write(tmp_path / "2024_trip", {"a.png": PNG}), instance_prompt="a").train[0].repeats == 1


@pytest.mark.parametrize(("settings", "caption"), [({}, "boat"), ({"class_prompt": "a boat"}, "a boat")])
def test_a_kohya_project_keeps_its_class_images_and_samples_apart(tmp_path, settings, caption):
    names = ["img/10_sks boat/a.png", "reg/1_boat/b.png", "model/sample/c.png"]
    data = read(write(tmp_path, dict.fromkeys(names, PNG)), **settings)
    assert [(each.name, each.caption) for each in data.train] == [(names[0], "sks boat")]
    assert [(each.name, each.caption) for each in data.class_images] == [(names[1], caption)]
    spec = Spec.parse({"base_model": "any", "dataset_path": str(tmp_path)} | settings)
    assert with_image_defaults(spec, data).class_prompt == caption


def test_class_images_from_the_settings_replace_those_of_a_kohya_project(tmp_path):
    project = write(tmp_path / "project", {"img/1_sks/a.png": PNG, "reg/1_boat/b.png": PNG})
    data = read(project, class_prompt="a", class_dataset_path=write(tmp_path / "boats", {"c.png": PNG}))
    assert [each.name for each in data.class_images] == ["c.png"]
    assert "are not used" in data.readers[0].stats.notes[0]


def test_images_in_other_formats_are_named(command, tmp_path):
    files = {"a.png": PNG, "b.bmp": "x", "c.v2.JPG": encoded(tiny_diffusion.shape(), "JPEG"), "d.avif": "x"}
    done = command(
        "data", write(tmp_path, files | {f"{n}.txt": n for n in ("a", "b", "c.v2", "d")}), "--jsonl"
    )
    assert [line["caption"] for line in done.lines()] == ["a", "c.v2"]
    assert "not used until converted: b.bmp, d.avif" in " ".join(done.err.split())


def test_the_fingerprint_is_the_one_in_the_first_releases_checkpoints():
    image = TrainingImage(None, "a.png", "0" * 32, ImageCrop((40, 30), (36, 28)), "it's a café", 2)
    assert (
        PreparedImages(32, [image, image], [image], [], []).fingerprint == "b61fe1e68bec7d3da18bb907045ec3cb"
    )


def _claiming(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.png": PNG}, "set/b.png: it has no caption"),
        ({"b.png": PNG[:-40], "b.txt": "b"}, "set/b.png: it is damaged"),
        ({"b.jpg": encoded(tiny_diffusion.shape(), "JPEG")[:-200], "b.txt": "b"}, "set/b.jpg: it is damaged"),
        ({"b.png": b"", "b.txt": "b"}, "set/b.png: it is not a JPEG"),
        ({"b.png": encoded(tiny_diffusion.shape(), "TIFF"), "b.txt": "b"}, "set/b.png: it is not a JPEG"),
        ({"b.png": _claiming(13_000), "b.txt": "b"}, "set/b.png: it has more than the limit of 150,000,000"),
        ({"b.png": _claiming(90_000), "b.txt": "b"}, "set/b.png: it has more than the limit of 150,000,000"),
        (
            {"metadata.csv": "file_name,text\ngone.png,x"},
            'set/metadata.csv line 2: there is no file "gone.png"',
        ),
        ({"metadata.jsonl": '{"file_name": "a.png", "said": "x"}'}, "line 1: .* set columns.text"),
    ],
)
def test_a_fault_names_its_file_or_is_skipped_on_request(tmp_path, files, message):
    folder = write(tmp_path / "set", {"a.png": PNG, "a.txt": "a"} | files)
    with pytest.raises(DataError, match=message):
        read(folder, trigger_word="sks")
    assert list(captions(folder, skip_invalid_rows=True)) == ["a.png"]


def test_captions_in_a_table_of_another_name_are_pointed_to(tmp_path):
    with pytest.raises(DataError, match=r"from captions\.csv, save that as metadata\.csv"):
        read(write(tmp_path / "set", {"a.png": PNG, "captions.csv": "Photo,Shows\na.png,a circle"}))


def test_what_is_not_an_image_dataset_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"no JPEG, PNG or WebP image. It has a.heic"):
        read(write(tmp_path / "phone", {"a.heic": "x"}))
    with pytest.raises(DataError, match="not a folder or a complete zip"):
        read(tmp_path / "phone/a.heic")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../a.png", PNG)
    with pytest.raises(DataError, match="points outside"):
        read(tmp_path / "a.zip")


@pytest.mark.parametrize(("resolution", "multiple"), [(512, 64), (1024, 32), (500, 64)])
def test_buckets_keep_the_area_and_crop_little(resolution, multiple):
    buckets = bucket_sizes(resolution, multiple, 4)
    assert all(w % multiple == h % multiple == 0 and 0.8 < w * h / resolution**2 <= 1 for w, h in buckets)
    usual = [(4032, 3024), (3024, 4032), (1920, 1080), (6000, 4000), (900, 900), (1170, 2532)]
    assert max(ImageCrop.nearest(size, buckets).cropped for size in usual) < 0.15
    assert len(bucket_sizes(resolution, multiple, 1)) == 1


def test_the_report_has_buckets_captions_and_a_contact_sheet(command, tmp_path):
    folder = tiny_diffusion.album(tmp_path, [(1024, 512)] * 9 + [(100, 100)] * 2)
    report = json.loads(command("data", folder, "--json", "--set", "eval_fraction=0").out)
    assert report["buckets"] == [
        {"width": 512, "height": 512, "count": 2},
        {"width": 640, "height": 384, "count": 9},
    ]
    assert report["pictures"][1]["caption"] == "a green circle 1"
    assert "2 image(s), such as" in report["notes"][0]
    sheet = Image.open(io.BytesIO(base64.b64decode(report["contact_sheet"].partition(",")[2])))
    assert sheet.getpixel((84, 84)) == pytest.approx((255, 0, 0), abs=8)
    assert sum(line["held_out"] for line in command("data", folder, "--jsonl").lines()) == 1
    assert "10 to train on, 1 held out" in command("data", folder).out

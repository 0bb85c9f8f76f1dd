"""Reading pictures in conversations, from every kind of file."""

import base64
import io
import json
import shutil
import socket
import unicodedata
import zipfile

import datasets
import numpy as np
import pytest
from PIL import Image

from loraworks import DataError, Spec
from loraworks.data.prepare import prepare
from loraworks.data.readers.pixels import load_upright
from loraworks.data.report import data_report
from loraworks.hub.vocabulary import load_vocabulary
from tests.support import tiny, vision

ONE, TWO = vision.picture(1), vision.picture(2)
ROWS = [
    vision.chat([ONE, "what"], "yes"),
    vision.chat(["who"], "no"),
    vision.chat([TWO, ONE, "which"], "tea"),
]
NAMES = [["a.png"], [], ["pictures/é.png", "a.png"]]
TEXTS = [("what", "yes"), ("who", "no"), ("which", "tea")]


@pytest.fixture
def prepared(checkpoint_of):
    def prepared(path, family="idefics3", uploads=None, **changes):
        source = {"dataset_id": "file-a"} if uploads else {"dataset_path": str(path)}
        spec = Spec.parse({"base_model": checkpoint_of(family), "eval_fraction": 0} | source | changes)
        return prepare(spec, load_vocabulary(spec.base_model), uploads or {})

    return prepared


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set" / "pictures").mkdir(parents=True)
    ONE.save(folder.parent / "a.png")
    TWO.save(folder / unicodedata.normalize("NFD", "é.png"))  # as macOS names it
    return folder.parent


def ids(data):
    return [data.example(number).ids.tolist() for number in data.train]


def with_parts(part_of):
    pictures = [[ONE], [], [TWO, ONE]]
    return [
        tiny.chat([*map(part_of, own), {"type": "text", "text": question}], answer)
        for own, (question, answer) in zip(pictures, TEXTS, strict=True)
    ]


def in_base64(image):
    return base64.b64encode(vision.encoded(image)).decode()


LAYOUTS = {
    "LlamaFactory": [
        tiny.chat("<image>" * len(names) + q, a) | {"images": names}
        for names, (q, a) in zip(NAMES, TEXTS, strict=True)
    ],
    "no markers": [
        {"question": q, "answer": a, "image": names} for names, (q, a) in zip(NAMES, TEXTS, strict=True)
    ],
    "a column each": [
        {"question": q, "answer": a} | dict(zip(("image_1", "image_2"), names, strict=False))
        for names, (q, a) in zip(NAMES, TEXTS, strict=True)
    ],
    "TRL": [
        row | {"images": names}
        for row, names in zip(with_parts(lambda _: {"type": "image"}), NAMES, strict=True)
    ],
    "paths in parts": with_parts(lambda each: {"type": "image", "image": NAMES[2][each is ONE]}),
    "Responses API": with_parts(lambda each: {"type": "input_image", "image_url": vision.data_url(each)}),
    "Anthropic": with_parts(
        lambda each: {"type": "image", "source": {"type": "base64", "data": in_base64(each)}}
    ),
    "Gemini": with_parts(lambda each: {"inlineData": {"mimeType": "image/png", "data": in_base64(each)}}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_tokens_of_openais(prepared, folder, tmp_path, layout):
    expected = ids(prepared(tiny.write_jsonl(tmp_path / "openai.jsonl", ROWS)))
    table = tiny.write_jsonl(folder / "rows.jsonl", LAYOUTS[layout])
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
    for path in (table, folder, archive):
        assert ids(prepared(path)) == expected


def test_parquet_and_saved_datasets_have_their_pictures_inside(prepared, tmp_path):
    expected = ids(prepared(tiny.write_jsonl(tmp_path / "openai.jsonl", ROWS)))
    cells = [
        [{"bytes": vision.encoded(each), "path": "x.png"} for each in own] for own in ([ONE], [], [TWO, ONE])
    ]
    questions, answers = zip(*TEXTS, strict=True)
    table = datasets.Dataset.from_dict(
        {
            "images": cells,
            "question": questions,
            "answer": answers,
            "image_url": ["https://a.invalid/x.png"] * 3,
        }
    ).cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in ("rows.parquet", "saved"):
        assert ids(prepared(tmp_path / name, ignore_columns=["image_url"])) == expected


def test_a_named_column_stands_for_its_pictures_in_a_template(prepared, folder, tmp_path):
    expected = tiny.write_jsonl(tmp_path / "openai.jsonl", [vision.chat(["Read ", ONE], "12")])
    (folder / "totals.csv").write_text("scan,total\na.png,12\n")
    data = prepared(folder, columns={"images": "scan", "prompt": "Read {scan}", "completion": "total"})
    assert ids(data) == ids(prepared(expected))
    assert "set: 1 picture(s) are named by no row, and were not read." in data_report(data)["notes"]


def test_a_column_that_only_says_where_a_picture_came_from_is_no_second_picture(prepared, folder, tmp_path):
    expected = ids(prepared(tiny.write_jsonl(tmp_path / "openai.jsonl", ROWS[:1])))
    row = {"question": "what", "answer": "yes", "image_path": "a.png"}
    for source in ({"image_name": "a.png"}, {"image_url": "https://a.invalid/a.png"}):
        assert ids(prepared(tiny.write_jsonl(folder / "rows.jsonl", [source | row]))) == expected


def test_a_numbered_column_is_never_taken_for_where_another_came_from(prepared, folder):
    row = {"question": "which", "answer": "tea", "image_1": vision.data_url(TWO), "image_2": "a.png"}
    with pytest.raises(DataError, match='"image_2" holds pictures'):
        prepared(tiny.write_jsonl(folder / "rows.jsonl", [row]))


@pytest.mark.parametrize("columns", [None, {"prompt": "What is the total?", "completion": "answer"}])
def test_a_table_with_no_questions_is_told_how_to_give_an_instruction(prepared, folder, columns):
    (folder / "totals.csv").write_text("image,answer\na.png,12\n")
    with pytest.raises(DataError) as refused:
        prepared(folder, columns=columns)
    assert 'columns.images=image and columns.prompt="{image}' in refused.value.message


@pytest.mark.parametrize("prompt", ["scan", "{scan}What is the total?"])
@pytest.mark.parametrize("images", [None, "scan"])
def test_a_prompt_that_reads_file_names_in_place_of_pictures_gets_a_note(prepared, folder, prompt, images):
    (folder / "totals.csv").write_text("scan,total\na.png,12\n")
    data = prepared(folder, columns={"prompt": prompt, "completion": "total", "images": images})
    is_noted = any("also set columns.images=scan." in note for note in data_report(data)["notes"])
    assert (data.has_pictures, is_noted) == (bool(images), not images)


def asking(picture, question="<image>what"):
    return tiny.chat(question, "yes") | {"images": picture if isinstance(picture, list) else [picture]}


BAD = {
    'the picture "b.png" is missing from the dataset\'s folder': asking("b.png"),
    'the picture "cut.png" cannot be used: it is damaged': asking("cut.png"),
    'the picture "rows.jsonl" cannot be used: it is not a JPEG': asking("rows.jsonl"),
    'the picture "../secret.png" is outside': asking("../secret.png"),
    'the picture "link.png" is outside': asking("link.png"),
    "it has 2 <image> marker(s) or empty image part(s), but lists 1": asking("a.png", "<image><image>"),
    "it has 1 <image> marker(s) or empty image part(s), but lists 0": tiny.chat("<image>what", "yes"),
    "picture 1 is not valid base64": asking("data:image/png;base64,abcde"),
    "picture 1 should be a data URL": asking("data:image/svg+xml,<svg/>"),
    "it has more than the limit of 64 pictures": asking(["a.png"] * 65, "what"),
    "its text has <image>, which this model keeps": tiny.chat("<image>", "an <image> tag")
    | {"images": ["a.png"]},
    "its text has the character U+FDD0": asking("a.png", "<image>\ufdd0"),
    "message 2 has a picture, which only a user's": tiny.chat("draw", [vision.part(ONE)]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_row_is_named_with_its_line_or_skipped(prepared, folder, message):
    (folder / "cut.png").write_bytes(vision.encoded(ONE)[:200])
    TWO.save(folder.parent / "secret.png")
    (folder / "link.png").symlink_to(folder.parent / "secret.png")
    table = tiny.write_jsonl(folder / "rows.jsonl", [asking("a.png"), BAD[message]])
    with pytest.raises(DataError) as refused:
        prepared(table)
    assert f"rows.jsonl line 2: {message}" in refused.value.message
    assert len(prepared(table, skip_invalid_rows=True).train) == 1


def test_a_web_address_is_refused_and_never_fetched(prepared, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        for row in (
            asking(address),
            tiny.chat([{"type": "image_url", "image_url": {"url": address}}], "yes"),
        ):
            with pytest.raises(DataError, match="line 1: picture 1 is a web address"):
                prepared(tiny.write_jsonl(tmp_path / "rows.jsonl", [row]))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_path_stays_inside_its_dataset(prepared, folder, tmp_path):
    table = tiny.write_jsonl(folder / "rows.jsonl", [asking(str(folder / "a.png"))])
    assert prepared(table).has_pictures
    with pytest.raises(DataError, match="came without its pictures"):
        prepared(None, uploads={"file-a": (table, "rows.jsonl")})
    with zipfile.ZipFile(archive := tmp_path / "set.zip", "w") as packed:
        packed.write(table, "rows.jsonl")
    for path in (archive, shutil.copy(table, folder / "pictures")):
        with pytest.raises(DataError, match="is outside the dataset"):
            prepared(path)


def test_a_picture_that_changes_or_arrives_is_noticed(prepared, folder):
    table = tiny.write_jsonl(folder / "rows.jsonl", [asking("a.png"), asking("late.png")])
    first, again = (prepared(table, skip_invalid_rows=True) for _ in range(2))
    assert again.parts[0].from_cache
    vision.picture(5, ONE.size).save(folder / "a.png")
    assert prepared(table, skip_invalid_rows=True).fingerprint != first.fingerprint
    ONE.save(folder / "late.png")
    assert len(prepared(table, skip_invalid_rows=True).train) == 2


def test_a_picture_that_could_not_be_read_is_noticed_once_it_can(prepared, folder):
    TWO.save(folder.parent / "outside.png")
    (link := folder / "link.png").symlink_to(folder.parent / "outside.png")
    table = tiny.write_jsonl(folder / "rows.jsonl", [asking("a.png"), asking("link.png")])
    assert len(prepared(table, skip_invalid_rows=True).train) == 1
    (folder.parent / "outside.png").replace(link)
    assert len(prepared(table, skip_invalid_rows=True).train) == 2


def test_rows_that_differ_only_in_their_pictures_are_no_duplicates(prepared, tmp_path):
    rows = [vision.chat([each, "what"], "yes") for each in (ONE, TWO, ONE)]
    assert data_report(prepared(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)))["duplicates"] == 1


def test_the_marker_is_text_in_a_file_with_no_pictures(prepared, tmp_path):
    rows = [tiny.chat("What is an <image> tag?", "SVG's") | {"images": ["a.png"]}]
    data = prepared(tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "qwen3_vl", ignore_columns=["images"])
    assert "an <image> tag" in data.vocabulary.tokenizer.decode(data.example(0).ids)
    assert any("<image>, which is read as text" in note for note in data_report(data)["notes"])


def test_the_model_sees_a_picture_upright_and_on_white(prepared, folder):
    clear = ONE.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 6, 6))
    (exif := Image.Exif())[0x0112] = 6
    clear.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    (white := ONE.copy()).paste("white", (0, 0, 6, 6))
    data = prepared(tiny.write_jsonl(folder / "rows.jsonl", [asking("turned.png")]), "qwen3_vl")
    (picture,) = data.example(0).pictures.values()
    expected = vision.processor("qwen3_vl").image_processor(white, return_tensors="pt")["pixel_values"]
    assert picture.process(picture.file)["pixel_values"].equal(expected)
    assert load_upright(picture.file.read(), 10**6).size == (picture.layout.width, picture.layout.height)


@pytest.mark.parametrize(
    ("family", "tokens"), [("idefics3", (20, 4)), ("qwen3_vl", (16, 4)), ("mistral3", (16, 4))]
)
def test_max_image_pixels_bounds_a_pictures_tokens(prepared, tmp_path, family, tokens):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [vision.chat([vision.picture(0, (99, 99)), "a"], "b")])
    found = (prepared(path, family, max_image_pixels=limit).example(0) for limit in (None, 256))
    assert tuple(int((example.ids < 0).sum()) for example in found) == tokens


@pytest.mark.parametrize("family", ["idefics3", "mistral3"])
def test_truncation_never_cuts_through_a_picture(prepared, tmp_path, family):
    turns = [
        *vision.chat([ONE, "a"], "b")["messages"],
        *vision.chat([vision.picture(3, (32, 32)), "c"], "d")["messages"],
    ]
    path = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [{"messages": [{"role": "system", "content": "s"}, *turns]}]
    )
    whole = prepared(path, family).example(0).ids
    places = np.flatnonzero(whole < 0)
    second = places[np.flatnonzero(-whole[places] % 2**16 == 0)[1] :]
    for length in (second[0] + 1, second[5], second[-1]):
        assert (
            prepared(path, family, max_seq_length=int(length)).example(0).ids.tolist()
            == whole[: second[0]].tolist()
        )
    assert len(prepared(path, family, max_seq_length=int(second[-1]) + 1).example(0).pictures) == 2


def test_the_report_shows_each_samples_pictures_their_tokens_and_the_trained_text(prepared, folder):
    report = data_report(prepared(tiny.write_jsonl(folder / "rows.jsonl", LAYOUTS["LlamaFactory"]), "gemma3"))
    assert report["pictures"] == {"sequences": 2, "distinct": 2, "tokens": 48, "most_tokens": 16}
    first, second, _ = json.loads(json.dumps(report))["samples"]
    (shown,) = first["pictures"]
    assert (shown["name"], shown["width"], shown["height"], shown["tokens"]) == ("a.png", *ONE.size, 16)
    assert Image.open(io.BytesIO(base64.b64decode(shown["thumbnail"].partition(",")[2]))).size == ONE.size
    assert "<start_of_image>[16 picture tokens]<end_of_image>" in first["segments"][0]["text"]
    assert first["segments"][1] == {"text": "yes<end_of_turn>", "trained": True}
    assert "pictures" not in second

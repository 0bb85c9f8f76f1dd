"""The first rows of a file, and what they seem to be."""

import base64
import csv
import json
import re
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from loraworks.data.preview import preview
from loraworks.errors import DataError
from loraworks.spec import ImageSpec
from tests.support import tiny, vision

CASES = Path(__file__).parents[1] / "cases"


def of(path, count=5, has_header=True):
    return preview(ImageSpec(dataset_path=str(path)), {}, count, has_header)


def test_the_cells_are_those_that_the_csv_module_reads():
    path = CASES / "text-stays-text.csv"
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    found = of(path, 3)
    assert ([column.name for column in found.columns], found.rows, found.has_more) == (header, rows[:3], True)
    assert not of(path, 50).has_more


@pytest.mark.parametrize(
    ("name", "shape", "parts"),
    [
        ("alpaca.json", "pair", {"prompt": "instruction", "completion": "output", "input": "input"}),
        ("sharegpt.json", "messages", {"messages": "conversations"}),
        ("unclear-columns.csv", None, {}),
        ("shapes/oasst_flat.jsonl", None, {}),
    ],
)
def test_the_shape_is_given_only_where_a_job_would_read_it(name, shape, parts):
    found = of(CASES / name)
    assert found.shape == shape
    assert found.parts.items() >= parts.items() and bool(found.parts) == bool(parts)


def test_each_columns_content_is_named_and_a_long_cell_is_cut(tmp_path):
    rows = [{"body": f"{n} " * 400, "mood": "ab"[n % 2], "size": n / 3, "tags": [n]} for n in range(20)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = of(path)
    assert [column.content for column in found.columns] == ["text", "labels", "numbers", "lists"]
    assert (found.label_column, len(found.rows[0][0]), found.rows[0][0][-1]) == ("mood", 500, "…")


def test_rows_are_given_whole_unless_they_are_too_large_or_too_deep(tmp_path):
    rows = [{"a": "x " * 400, "b": [{"c": 1.5}]}, {"a": "x" * 40_000}, {"b": json.loads("[" * 40 + "]" * 40)}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"b": float("nan")}])))
    assert of(path).items == [rows[0], None, None, {"b": None}]


@pytest.mark.parametrize(
    ("name", "is_feedback"), [("Thumbs up", True), ("label", True), ("synthetic", False)]
)
def test_a_column_of_flags_is_taken_for_thumbs_only_by_its_name(tmp_path, name, is_feedback):
    (path := tmp_path / "a.csv").write_text(f"prompt,response,{name}\nTea?,Here.,yes\nCake?,What?,no\n")
    found = of(path)
    assert (found.columns[-1].content, found.feedback_column) == ("flags", name if is_feedback else None)


def test_a_number_is_a_name_in_a_header_and_a_position_without_one(tmp_path):
    (path := tmp_path / "a.csv").write_text("2023,2024\ntea,thé\n")
    assert [column.name for column in of(path).columns] == ["2023", "2024"]
    found = of(path, has_header=False)
    assert ([column.name for column in found.columns], found.rows[0]) == ([1, 2], ["2023", "2024"])


def test_a_bad_row_is_named_and_a_file_of_none_but_those_is_refused(tmp_path):
    assert "line 3: it is not valid JSON" in of(CASES / "bad-line.jsonl").problem
    (path := tmp_path / "a.jsonl").write_text('{"text": \n')
    with pytest.raises(DataError, match=r"a\.jsonl"):
        of(path)


def test_images_are_listed_with_their_captions_and_without_the_class_images():
    found = of(CASES / "shapes/kohya_project")
    assert (found.images, found.rows[0]) == (2, ["img/10_sks boat/a.png", "sks boat"])


PNG = vision.encoded(vision.picture(0))
URL = vision.data_url(vision.picture(0))
JPEG = base64.encodebytes(vision.encoded(vision.picture(0), "JPEG")).decode()
ASKED = {"question": "What is it?", "answer": "A ferry."}
CHAT = vision.chat([vision.picture(0), "What is it?"], "A ferry.")


def contents(found):
    return {column.name: column.content for column in found.columns}


@pytest.mark.parametrize(
    ("name", "row", "column", "content"),
    [
        ("a.jsonl", CHAT, "messages", "lists"),
        ("a.csv", {"messages": json.dumps(CHAT["messages"]).replace("/", "\\/")}, "messages", "lists"),
        ("a.jsonl", tiny.chat("<image>What is it?", "A ferry.") | {"images": [URL]}, "images", "pictures"),
        ("a.csv", ASKED | {"photo": JPEG}, "photo", "pictures"),
        ("a.parquet", {"file": "a.png", "scan": {"bytes": PNG, "path": None}} | ASKED, "scan", "pictures"),
    ],
)
def test_pictures_in_rows_are_found_and_their_data_is_never_shown(tmp_path, name, row, column, content):
    if (path := tmp_path / name).suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    else:
        tiny.write_jsonl(path, [row])
    found = of(path)
    assert (found.picture_column, contents(found)[column]) == (column, content)
    assert found.shape in ("messages", "pair") and "<picture>" in found.rows[0][list(row).index(column)]
    assert "What is it?" in str(found.items) and not re.search(r"[\w+/]{20}|base64", found.model_dump_json())


@pytest.mark.parametrize("cell", ["https://example.com/a.png", "a.png", "UklGR is how a WebP file starts."])
def test_a_table_that_came_without_pictures_has_none(tmp_path, cell):
    found = of(tiny.write_jsonl(tmp_path / "a.jsonl", [ASKED | {"image": cell}]))
    assert (found.picture_column, found.rows[0][-1]) == (None, cell)


@pytest.mark.parametrize(
    ("table", "header", "images"),
    [
        ("metadata.csv", "file_name,question,answer", None),
        ("metadata.csv", "file_name,prompt,response", None),
        ("metadata.csv", "file_name,shop,total", None),
        ("receipts.csv", "scan,shop,total", None),
        ("metadata.csv", "file_name,text,source", 2),
    ],
)
def test_a_zip_is_one_of_images_only_if_its_table_has_just_captions(tmp_path, table, header, images):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr(table, f"{header}\na.png,one,two\nb.png,three,four\n")
        for name in ("a.png", "b.png"):
            archive.writestr(name, PNG)
    found = of(path)
    assert (found.images, found.has_images, found.problem) == (images, True, None)
    assert (found.picture_column, found.columns[0].content) == (header.partition(",")[0], "pictures")
    assert found.rows[0] == ["a.png", "one", "two"]

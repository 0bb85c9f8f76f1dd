"""Pictures in conversations, from a dropped file to a chat, with a real worker and a tiny model."""

import base64
import io
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.app.dashboard.test_accessibility import overflow_on_a_phone, serious_faults
from tests.app.dashboard.test_form import written
from tests.app.dashboard.test_goals import train
from tests.support import vision
from tests.support.browser import MARKUP, PATIENCE, drop, tab, table
from tests.support.service import Service

pytestmark = pytest.mark.browser

INSTRUCTION = "What is the {total}?"
_PASTE = """(box, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("pictures"), tmp_path_factory.getbasetemp()) as service:
        yield service


def png(seed, size=(32, 24)):
    return vision.encoded(vision.picture(seed, size))


def zipped(header, *cells):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        rows = [[f"{at}.png", *(f"{at} {cell}" for cell in cells)] for at in range(6)]
        archive.writestr("metadata.csv", table(header, *rows))
        for at in range(6):
            archive.writestr(f"{at}.png", png(at))
    return file.getvalue()


def start_with(page, name, content):
    page.goto("/#/new")
    drop(page, name, content)
    return page.get_by_role("region", name="First rows")


def goals(page):
    return page.get_by_role("radiogroup", name="Goal").locator("b")


def assert_accessible(page):
    assert (serious_faults(page), overflow_on_a_phone(page)) == ([], 0)


@pytest.mark.usefixtures("no_data_reports")
def test_a_zip_of_questions_gets_a_model_that_sees_with_its_picture_size(page):
    rows = start_with(page, "forms.zip", zipped(["file_name", "question", "answer"], "what?", "tea"))
    expect(page.get_by_role("radio", name="Answer about pictures")).to_be_checked()
    expect(rows.locator("th")).to_have_text(["file_namePictures", "questionPrompt", "answerAnswer"])
    expect(page.locator(".preview figcaption")).to_contain_text("with pictures in “file_name”")
    page.get_by_role("radio", name="SmolVLM-256M-Instruct").check()
    page.get_by_label("Train the vision tower").select_option("projector")
    assert written(page).items() >= {"max_image_pixels": 512**2, "train_vision": "projector"}.items()

    page.get_by_label("Prompt", exact=True).select_option("file_name")
    expect(page.get_by_label("Instruction")).to_be_visible()
    assert written(page)["columns"] == {"images": "file_name", "prompt": "file_name"}

    page.get_by_role("radio", name="Answer like this").check()
    expect(page.get_by_role("radio", name="SmolLM2-135M-Instruct")).to_be_visible()
    spec = written(page)
    assert (spec.keys(), spec["ignore_columns"]) == ({"name", "dataset_id", "ignore_columns"}, ["file_name"])


@pytest.mark.usefixtures("no_data_reports")
def test_a_zip_of_captions_can_teach_to_draw_or_to_describe(page):
    start_with(page, "album.zip", zipped(["file_name", "text"], "a boat"))
    expect(goals(page)).to_have_text(["Answer about pictures", "Draw"])
    expect(page.get_by_role("radio", name="Draw")).to_be_checked()
    page.get_by_role("radio", name="Answer about pictures").check()
    assert written(page)["columns"] == {"images": "file_name", "prompt": "file_name", "completion": "text"}


@pytest.mark.usefixtures("no_data_reports")
def test_the_bytes_in_a_parquet_file_are_the_prompt_of_each_goal_that_sees(page):
    rows = [{"scan": {"bytes": png(at), "path": None}, "total": at + 2} for at in range(4)]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    expect(start_with(page, "scans.parquet", file.getvalue())).to_contain_text("<picture>")
    assert written(page)["columns"] == {"images": "scan", "prompt": "scan", "completion": "total"}
    page.get_by_role("radio", name="Learn from a checker").check()
    page.get_by_label("Instruction").fill("How much?")
    page.get_by_role("radio", name="SmolVLM-256M-Instruct").check()
    spec = written(page)
    assert spec["columns"] == {"images": "scan", "prompt": "{scan}How much?"}
    assert spec["grader"]["reference"] == "{{item.total}}"


@pytest.mark.usefixtures("no_data_reports")
def test_data_urls_in_conversations_are_found_and_not_shown(page):
    rows = start_with(page, "chats.jsonl", "\n".join(map(json.dumps, vision.conversations())).encode())
    expect(page.get_by_role("radio", name="Answer about pictures")).to_be_checked()
    expect(page.locator(".preview figcaption")).to_contain_text("with pictures in “messages”")
    expect(rows).to_contain_text("<picture>")
    expect(rows).not_to_contain_text("base64")
    expect(goals(page).filter(has_text="Answer like this")).to_have_count(0)
    assert "columns" not in written(page)


def test_a_table_with_no_questions_is_learnt_and_its_model_is_shown_pictures(page, service, tmp_path):
    page.set_default_timeout(PATIENCE)
    model = vision.save_checkpoint(tmp_path / "model", "qwen3_vl")
    start_with(page, "receipts.zip", content := zipped(["file_name", "total"], "tea"))
    page.get_by_label("Instruction").fill(INSTRUCTION)
    drop(page, "exam.zip", content, page.get_by_label("Test file").locator(".drop"))
    expect(page.get_by_label("Test file")).to_contain_text("uploaded just now")
    page.get_by_label("Most pixels in a picture").fill("256")
    page.get_by_label("Train the vision tower").select_option("true")
    page.get_by_label("Base model").fill(model)
    page.keyboard.press("Enter")
    sample = page.locator(".sample").first
    expect(sample.locator("img")).to_have_js_property("naturalWidth", 32, timeout=PATIENCE)
    expect(sample.locator("pre")).to_contain_text(INSTRUCTION)
    assert_accessible(page)

    folder, report = train(page, service, model)
    assert (report["spec"]["max_image_pixels"], report["spec"]["train_vision"]) == (256, True)
    expect(page.locator(".wrong-rows .input").first).to_contain_text('0.png"] ' + INSTRUCTION)
    data = json.loads((folder / "data_report.json").read_text())
    (first,), totals = data["samples"][0]["pictures"], data["pictures"]
    shown = tab(page, "Data")
    expect(shown.locator(".thumbnails li").first).to_have_text(
        f"{first['name']}32 \N{MULTIPLICATION SIGN} 24, {first['tokens']} tokens"
    )
    expect(shown).to_contain_text(f"Picture tokens{totals['tokens']}")

    predict = tab(page, "Predict")
    drop(page, "more.zip", content, predict.locator(".drop"))
    predict.get_by_label("Pictures column").select_option("file_name")
    predict.get_by_label("Longest answer").fill("2")
    predict.get_by_role("button", name="Predict on every row").click()
    expect(predict.locator(".jobs .badge")).to_have_text("Completed", timeout=PATIENCE)

    chat_with_pictures(page)


def chat_with_pictures(page):
    chat, large = tab(page, "Chat"), png(3, (2400, 2000))
    expect(box := chat.get_by_label("Message")).to_have_value(INSTRUCTION)
    with page.expect_file_chooser() as chooser:
        chat.get_by_role("button", name="Attach a picture").click()
    files = {MARKUP: png(0), "notes.png": b"no picture", "large.png": large}
    chooser.value.set_files([{"name": n, "mimeType": "image/png", "buffer": b} for n, b in files.items()])
    expect(chat.get_by_role("alert")).to_contain_text("notes.png cannot be read as a picture")
    drop(page, "dropped.png", png(1), box)
    box.evaluate(_PASTE, list(png(2)))
    expect(attached := chat.get_by_label("Attached pictures").locator("img")).to_have_count(4)
    assert_accessible(page)
    chat.get_by_role("button", name="Remove dropped.png").click()
    chat.get_by_label("Longest answer").fill("3")
    with page.expect_response("**/v1/chat/completions") as answered:
        box.press("Enter")
    assert answered.value.ok, answered.value.text()
    ((*pictures, text),) = (turn["content"] for turn in answered.value.request.post_data_json["messages"])
    chosen, smaller, pasted = (base64.b64decode(p["image_url"]["url"].partition(",")[2]) for p in pictures)
    assert (chosen, pasted, text) == (png(0), png(2), {"type": "text", "text": INSTRUCTION})
    assert Image.open(io.BytesIO(smaller)).size == (2244, 1870)
    expect(chat.get_by_role("button", name="Send")).to_be_visible(timeout=PATIENCE)
    expect(chat.get_by_role("alert")).to_have_count(0)
    expect(attached).to_have_count(0)
    expect(chat.get_by_role("log").get_by_role("img", name=MARKUP)).to_have_js_property("naturalWidth", 32)
    assert_accessible(page)

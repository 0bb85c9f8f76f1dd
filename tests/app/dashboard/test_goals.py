"""From a file to a result for each goal, with only the form and a real worker.

test_journey.py has the goals to answer and to classify.
"""

import json
import random
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import tiny, tiny_diffusion
from tests.support.browser import MARKUP, PATIENCE, drop, tab, table
from tests.support.service import Service

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("no_data_reports")]

_chance = random.Random(0)
ROWS = [[tiny.sentence(_chance) for _ in range(3)] for _ in range(30)]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("goals"), tmp_path_factory.getbasetemp()) as service:
        yield service


@pytest.fixture
def page(page):
    page.set_default_timeout(PATIENCE)
    return page


def choose(page, name, content, goal):
    page.goto("/#/new")
    drop(page, name, content)
    page.get_by_role("radio", name=goal).check()


def train(page, service, model, steps=2):
    """Return the project's folder and its report, and leave the page on its results."""
    page.get_by_label("Or a number of steps").fill(str(steps))
    page.get_by_label("Base model").fill(model)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Start training").click()
    page.locator(
        ".heading .badge:is([data-status=completed], [data-status=failed]), .start-bar .bad"
    ).wait_for()
    assert page.get_by_role("alert").all_text_contents() == []
    folder = service.output(page.url.rpartition("/")[2])
    tab(page, "Results")
    return folder, json.loads((folder / "report.json").read_text())


def measure(page, name):
    """Its values before and after training."""
    row = page.get_by_role("region", name="Evaluations").get_by_role("row", name=name).first
    row.wait_for()
    return [float(text) for text in row.locator("b").all_text_contents()]


def held_out(report, name):
    return pytest.approx(
        [report[f"held_out_{when}"][name] for when in ("before", "after")], rel=2e-3, abs=1e-9
    )


def test_pairs_are_learnt_with_the_chosen_objective(page, service, llama):
    choose(page, "pairs.csv", table(["asked", "liked", "disliked"], *ROWS), "Prefer")
    expect(page.get_by_role("radio", name="DPO")).to_be_checked()
    page.get_by_role("radio", name="SimPO").check()
    _, report = train(page, service, llama)
    assert (report["spec"]["objective"], report["spec"]["columns"]["rejected"]) == ("simpo", "disliked")
    assert measure(page, "Margin") == held_out(report, "margin/preference")


def test_thumbs_are_learnt_and_counted(page, service, llama):
    rows = [[prompt, answer, "no" if at % 3 else "yes"] for at, (prompt, answer, _) in enumerate(ROWS)]
    choose(page, "log.csv", table(["asked", "said", "fine"], *rows), "Learn from thumbs")
    _, report = train(page, service, llama)
    assert (report["spec"]["objective"], report["spec"]["columns"]["label"]) == ("kto", "fine")
    expect(tab(page, "Data").locator(".figures")).to_contain_text("Good answers10and 20 bad")


def test_a_teacher_is_learnt_from(page, service, llama, tmp_path):
    choose(page, "qa.csv", table(["question", "answer"], *(row[:2] for row in ROWS)), "Learn from a teacher")
    page.get_by_label("Teacher", exact=True).fill(
        teacher := tiny.save_model(tmp_path / "large", hidden_size=64)
    )
    _, report = train(page, service, llama)
    assert report["spec"]["teacher_model"] == teacher
    assert measure(page, "Loss") == held_out(report, "loss")


def test_a_text_is_continued(page, service, llama):
    choose(page, "story.txt", "\n".join(map(" ".join, ROWS)).encode(), "Continue text")
    page.get_by_label("Prompts to try").get_by_role("textbox").fill("the ferry")
    _, report = train(page, service, llama)
    (sample,) = report["samples"]
    expect(page.locator(".exchange p")).to_have_text(["the ferry", sample["before"], sample["after"]])


def test_pictures_are_learnt_and_drawn(page, service, tmp_path):
    tiny_diffusion.album(tmp_path / "album", [(32, 32)] * 3, captions=False)
    content = Path(tiny_diffusion.zipped(tmp_path / "album", tmp_path / "toy.zip")).read_bytes()
    choose(page, "toy.zip", content, "Draw")
    page.get_by_label("What the pictures show").fill("a sks toy")
    page.get_by_label("Prompts to draw").get_by_role("textbox").fill("a sks toy at sea")
    train(page, service, tiny_diffusion.save_pipeline(tmp_path / "model", "v1"))
    expect(page.locator(".strip img").last).to_have_js_property("naturalWidth", 32, timeout=PATIENCE)


def test_a_grader_is_built_tried_and_learnt_from_and_its_answers_are_read(page, service, llama):
    # The number is past what a preview shows of a cell.
    rows = [[f"{MARKUP} {row[0]}", f"{'so ' * 200}it is {at}"] for at, row in enumerate(ROWS)]
    choose(page, "sums.csv", content := table(["asked", "worked out"], *rows), "Learn from a checker")
    trial = page.get_by_role("region", name="Try the grader")

    def grade(answer, expected):
        trial.get_by_label("An answer to grade").fill(answer)
        page.keyboard.press("Enter")
        expect(trial.locator(".grade > *")).to_have_text(expected, timeout=PATIENCE)

    (kind := page.get_by_label("Grader", exact=True)).select_option("number")
    trial.get_by_label("Row").select_option(index=3)
    grade("I make it 3", ["Reward 1"])
    kind.select_option("multi")
    expect(trial.locator(".grade")).to_have_count(0)
    grader = page.locator('[data-setting="grader"]').first
    for at, (name, type) in enumerate([("right", "number"), ("vowel", "pattern")], 1):
        grader.get_by_role("button", name="Add to graders").click()
        page.keyboard.type(name)
        grader.get_by_role("combobox", name=f"graders {at}").select_option(type)
    grader.get_by_label("pattern", exact=True).fill("[aeiou]")
    grader.get_by_role("group", name="graders 1").get_by_label("Insert into reference").select_option(
        "worked out"
    )
    grader.get_by_label("calculate_output").fill("right + vowel / 2")
    grade("I make it 4", ["Reward 0.5", "right 0", "vowel 1"])

    drop(page, "exam.csv", content, page.get_by_label("Test file").locator(".drop"))
    expect(page.get_by_label("Test file")).to_contain_text("uploaded just now", timeout=PATIENCE)
    page.get_by_label("Longest answer").fill("3")
    page.get_by_label("Answers to each prompt").fill("4")
    folder, report = train(page, service, llama, steps=3)
    assert measure(page, "Reward Held-out") == held_out(report, "reward")
    expect(page.get_by_role("region", name="Evaluations")).not_to_contain_text("Loss")
    lowest = min(row["result_reward"] for row in tiny.read_jsonl(folder / "evaluations/grader.jsonl"))
    expect(page.locator(".wrong-rows .wrong .grade b").first).to_have_text(f"Reward {lowest:g}")

    for group in reversed(tiny.read_jsonl(folder / "graded_answers.jsonl")):
        expect(page.get_by_label("Step", exact=True)).to_have_value(str(group["step"]))
        expect(page.locator("[role=tabpanel] .sample pre")).to_have_text(group["prompt"])
        expect(page.locator(".graded .grade b")).to_have_text(
            [f"Reward {a['reward']:g}" for a in group["answers"]]
        )
        texts = page.locator(".graded .answer > p:not(.hint)").all_text_contents()
        assert texts == [answer["text"] or "(nothing)" for answer in group["answers"]]
        page.get_by_role("button", name="Earlier step").click()
    assert page.locator("main img, main script").count() == 0

    titles = tab(page, "Overview").locator("h2:visible")
    expect(titles).to_contain_text(["Reward", "Reward (right)", "Reward (vowel)", "Answer length", "Entropy"])
    shown = (
        page.locator(".latest .figures > div", has_text="Held-out reward").locator("dd").all_text_contents()
    )
    assert [float(text.removeprefix("from ")) for text in reversed(shown)] == held_out(report, "reward")
    expect(tab(page, "Data").locator(".figures")).to_contain_text("Prompt tokens")

"""Every screen and dialog, checked by axe-core in the light and the dark theme, and at a phone's width."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from axe_playwright_python.base import AXE_SCRIPT
from PIL import Image
from playwright.sync_api import expect

from app.store import jobs, workers
from loraworks.errors import DataError
from loraworks.formats import outputs
from loraworks.formats.graded_answers import GradedGroup
from tests.support import classifier
from tests.support.browser import PATIENCE
from tests.support.runs import Run, line, trained
from tests.support.service import eventually
from tests.support.store import offer

pytestmark = pytest.mark.browser

STATIC = Path(__file__).parents[3] / "app/dashboard/static"


def _vary(name):
    return ("[aria-label='A setting to vary']", name), "button:text('Vary it')"


# Each screen has an address, steps, and an element that shows that it is complete. A step is something to
# click, or a field with what to enter in it.
SCREENS = {
    "projects": ("/", [], ".projects"),
    "missing page": ("/nowhere", [], ".empty"),
    "empty form": ("/new", [], ".drop"),
    "filled form": ("/projects/{chat}/clone", [".advanced > summary", ".group > summary"], ".group[open]"),
    "classifier's form": ("/projects/{classifier}/clone", [], ".choice"),
    "grader's form": ("/projects/{running}/clone", [], "section.trial"),
    "overview": ("/projects/{running}", [], ".line"),
    "cancel dialog": ("/projects/{running}", ["button:text('Cancel')"], "dialog"),
    "graded answers": ("/projects/{running}/results", [], ".graded"),
    "picture dialog": ("/projects/{running}/results", [".strip button:has([src])"], "dialog"),
    "log": ("/projects/{running}/log", [], ".log div"),
    "failure": ("/projects/{failed}", [], ".notice.bad"),
    "verdict": ("/projects/{chat}", [], ".line"),
    "delete dialog": ("/projects/{chat}", ["[title=Delete]"], "dialog"),
    "results": ("/projects/{chat}/results", [], ".exchange"),
    "chat": (
        "/projects/{chat}/chat",
        ["details.card > summary", "button:text('Describe a tool')", ("[aria-label=Message]", "Tea?")],
        ".tuned .reasoning",
    ),
    "data": ("/projects/{chat}/data", [], ".sample"),
    "details": ("/projects/{chat}/details", [], ".snippet"),
    "files": ("/projects/{chat}/files", [], ".files"),
    "jobs": ("/projects/{chat}/jobs", [], ".jobs li"),
    "job dialog": ("/projects/{chat}/jobs", ["[title^='Delete this']"], "dialog"),
    "classifier's results": ("/projects/{classifier}/results", [], ".wrong-rows li"),
    "classifier's data": ("/projects/{classifier}/data", [], ".classes"),
    "predict": ("/projects/{classifier}/predict", [("textarea", "dog dog")], ".predicted"),
    "compare": ("/compare?ids={running},{chat}", [], ".line"),
    "datasets": ("/datasets", [], ".listing table"),
    "dataset": ("/datasets/{dataset}", [], ".preview"),
    "dataset dialog": ("/datasets", ["[title^=Delete]"], "dialog"),
    "sweeps": ("/sweeps", [], ".listing table"),
    "sweep": ("/sweeps/{sweep}", [], ".best-trial"),
    "sweep dialog": ("/sweeps/{sweep}", ["[title=Delete]"], "dialog"),
    "new sweep": (
        "/projects/{failed}/sweep",
        [*_vary("learning_rate"), ".varied label:text('Range')", *_vary("rank"), *_vary("lr_scheduler")],
        ".varied .ticks",
    ),
    "workers": ("/workers", [], ".device"),
    "usage": ("/usage", [], ".limits"),
    "sign in": ("/", ["[title='Sign out']"], ".sign-in"),
}

_OPEN_AFRESH = """(address) => {
    history.pushState(null, "", address);
    dispatchEvent(new Event("hashchange"));
}"""
_SERIOUS = """async (rules) => {
    const options = { preload: false, resultTypes: ["violations"], ...(rules && { runOnly: rules }) };
    const { violations } = await axe.run(document.querySelector("dialog") ?? document, options);
    return violations
        .filter(({ impact }) => ["serious", "critical"].includes(impact))
        .flatMap(({ id, nodes }) => nodes.map((node) => [id, node.html.slice(0, 120), node.failureSummary]));
}"""


def serious_faults(page):
    """Return the theme, rule, element and cause of each. Only the rules on colours depend on the theme."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    found = []
    for theme, rules in (("light", None), ("dark", ["color-contrast", "link-in-text-block"])):
        page.emulate_media(color_scheme=theme)
        found += [(theme, *fault) for fault in page.evaluate(_SERIOUS, rules)]
    return found


def a_running_project(service, settings):
    """It has both graded answers and sample pictures, which saves a project."""
    service.run(settings | {"name": "Sums", "max_steps": 100, "grader": {"type": "pattern", "pattern": "4"}})
    run = Run(service, service.store)
    usual = {
        "reasoning": None,
        "parts": {},
        "reason": "It was compared with 4.",
        "tokens": 2,
        "truncated": False,
    }
    answers = [
        usual | {"text": text, "reward": max(sign, 0), "advantage": sign}
        for text, sign in (("4", 1), ("5", -1))
    ]
    group = GradedGroup(step=40, dataset="sums.csv", row=0, prompt="2 + 2?", answers=answers)
    run.write(outputs.GRADED_ANSWERS, f"{json.dumps(group.model_dump())}\n")
    run.steps([line(step, reward=step / 50) for step in range(1, 41)])
    levels = ("INFO", "WARNING", "ERROR")
    run.write("train.log", "".join(f"2026-01-01 10:00:00,000 {level} A line.\n" for level in levels))
    Image.new("RGB", (64, 64), "teal").save(picture := io.BytesIO(), "PNG")
    run.write(path := "samples/step-000040/1.png", picture.getvalue())
    samples = [{"step": 40, "prompt": "A teapot", "seed": 1, "path": path}]
    run.write("samples/index.json", json.dumps({"format_version": 1, "samples": samples}))
    return run.id


def an_ended_sweep(service, settings):
    body = {"spec": settings | {"name": "Support"}, "space": {"rank": [4, 8]}, "prune": False}
    sweep = service.http.post("/sweeps", json=body).json()["id"]
    for loss in (1.5, 1.25):
        eventually(lambda: service.http.get("/projects", params={"status": "queued"}).json()["data"])
        run, curve = Run(service, service.store), [[0.1, 2 * loss], [0.4, 1.2 * loss], [1, loss]]
        run.do(jobs.heartbeat, 3600, progress={"eval_loss": loss, "held_out_curve": curve})
        run.do(jobs.complete)
    eventually(lambda: service.http.get(f"/sweeps/{sweep}").json()["status"] == "completed")
    return sweep


@pytest.fixture
def made(service, settings, visit, tmp_path):
    """The ids of one of everything that a screen can show."""
    with Path(settings["dataset_path"]).open("rb") as file:
        dataset = service.http.post("/datasets", files={"file": file}).json()["id"]
    uploaded = {name: value for name, value in settings.items() if name != "dataset_path"}
    service.run(uploaded | {"dataset_id": dataset, "name": "Ticket replies"})
    (failed := Run(service, service.store)).do(jobs.fail, DataError("Line 4 has no answer."))
    chat, _ = trained(service, settings | {"name": "Ferry assistant", "sample_prompts": ["Tea?"]})
    service.http.post(f"/projects/{chat}/merges").raise_for_status()
    Run(service, service.store).do(jobs.fail, DataError("The disk is full."))
    service.store.do(workers.register, "w", offer(24, 80).devices, 3600)
    return SimpleNamespace(
        dataset=dataset,
        failed=failed.id,
        chat=chat,
        classifier=trained(service, classifier.job(tmp_path) | {"name": "Moods"})[0],
        running=a_running_project(service, settings),
        sweep=an_ended_sweep(service, settings),
    )


def show(page, made, address, steps, complete):
    page.evaluate(_OPEN_AFRESH, f"#{address.format_map(vars(made))}")
    for step in steps:
        target, text = (step, None) if isinstance(step, str) else step
        element = page.locator(f"{target} >> visible=true").first
        if text is None:
            element.click()
        elif element.evaluate("(element) => element.matches('select')"):
            element.select_option(text)
        else:
            element.press_sequentially(f"{text}\n")
    expect(page.locator(f"{complete} >> visible=true").first).to_be_attached(timeout=PATIENCE)


def overflow_on_a_phone(page):
    """Return by how many pixels the page, its tabs or its list are too wide."""
    desktop = page.viewport_size
    page.set_viewport_size({"width": 360, "height": 640})
    excess = page.locator("html, nav, .tabs, .listing .scrolls").evaluate_all(
        "(all) => Math.max(...all.map((each) => each.scrollWidth - each.clientWidth))"
    )
    page.set_viewport_size(desktop)
    return excess


@pytest.mark.usefixtures("no_data_reports")
def test_no_screen_has_a_serious_fault_or_is_wider_than_a_phone(page, service, visit, made):
    # A real answer would import torch.
    choice = {"delta": {"reasoning_content": "Tea?", "content": "Yes."}, "finish_reason": "stop"}
    answer = f"data: {json.dumps({'choices': [choice]})}\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=answer))
    page.refusals, loaded = ["401"], set()  # of signing out
    page.on("request", lambda request: loaded.add(request.url.partition("/static/")[2]))
    visit("/workers", service.key)
    faults = []
    for name, screen in SCREENS.items():
        show(page, made, *screen)
        faults += [" ".join((name, *fault)) for fault in serious_faults(page)]
        if excess := overflow_on_a_phone(page):
            faults.append(f"{name} is {excess} pixels too wide")
    assert not faults, "\n".join(faults)
    modules = {path.relative_to(STATIC).as_posix() for path in (STATIC / "pages").rglob("*.js")}
    assert not modules - loaded, "Add a screen that uses these to SCREENS."


def test_the_check_finds_a_missing_name_and_a_colour_that_is_faint_in_one_theme(page, visit):
    visit("/")
    expect(page.locator("h1")).to_be_visible()
    page.evaluate(
        """() => {
            document.querySelector("main").append(document.createElement("input"));
            document.querySelector("h1").style.color = "#222";
        }"""
    )
    assert [fault[:2] for fault in serious_faults(page)] == [("light", "label"), ("dark", "color-contrast")]

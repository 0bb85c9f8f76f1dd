"""Starting, watching and ending sweeps, on a service with keys and no worker."""

import re

import pytest
from playwright.sync_api import expect

from app.store import jobs
from loraworks.errors import DataError
from loraworks.spec.sweep import VARIABLE
from tests.app.dashboard.test_accessibility import serious_faults
from tests.support.browser import MARKUP, drop
from tests.support.runs import Run
from tests.support.service import eventually

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("no_data_reports")]


def vary(page, name):
    page.get_by_label("A setting to vary").select_option(name)
    page.get_by_text("Vary it").click()
    return page.locator(f'[data-setting="space.{name}"]').first


def started(page, service):
    """Start the sweep, and return it as the service has it. Cancelling it leaves the queue empty."""
    with page.expect_response("**/api/v1/sweeps") as answered:
        page.get_by_text("Start the sweep").click()
    assert answered.value.ok, answered.value.text()
    page.wait_for_url(re.compile("/sweeps/sweep-"))
    return service.http.post(f"{page.url.partition('#')[2]}/cancel").json()


def test_a_project_is_swept_over_a_range_and_lists(page, service, visit, settings):
    page.refusals = ["422"]
    visit(f"/projects/{service.create(settings)}")
    page.get_by_role("link", name="Sweep", exact=True).click()
    expect(page.get_by_label("A setting to vary").locator("option")).to_have_text(
        ["Choose a setting", *VARIABLE]
    )
    rate = vary(page, "learning_rate")
    page.keyboard.type("1e-3, 1e-4")
    rate.get_by_label("Range").check()
    rate.get_by_label("Scale").select_option("Linear")
    schedule = vary(page, "lr_scheduler")
    for choice in ("cosine", "constant"):
        schedule.get_by_label(choice, exact=True).check()
    page.get_by_label("Trials", exact=True).fill("5")
    page.get_by_label("Prune weak trials").uncheck()
    rank = vary(page, "rank")
    page.get_by_text("Start the sweep").click()
    expect(refusal := page.locator(".start-bar .notice")).to_contain_text("rank needs at least one value")
    rank.get_by_label("Values, separated by commas").fill("4, 0")
    page.get_by_text("Start the sweep").click()
    refusal.get_by_text("Go to space.rank").click()
    rank.get_by_label("Values, separated by commas").fill("4, 16")
    page.reload()  # which must lose nothing

    sweep = started(page, service)
    assert sweep["space"] == {
        "learning_rate": {"low": 1e-4, "high": 1e-3, "log": False},
        "lr_scheduler": ["cosine", "constant"],
        "rank": [4, 16],
    }
    assert (sweep["max_trials"], sweep["prune"]) == (5, False)
    assert {name: sweep["spec"][name] for name in settings} == settings


def test_the_form_of_a_new_project_becomes_a_sweep(page, service, visit, llama):
    visit("/new")
    drop(page, "notes.csv", b"question,answer\nTea?,Yes please.\nDog?,In the garden.\n")
    expect(page.get_by_role("region", name="First rows")).to_be_visible()
    page.get_by_label("Base model").fill(llama)
    page.get_by_text("Set up a sweep").click()
    expect(page.locator("h1")).to_have_text("New sweep")
    vary(page, "target_modules")
    for modules in ("all-linear", "q_proj, v_proj"):
        page.get_by_label("Add to target_modules").click()
        page.keyboard.type(modules)
    sweep = started(page, service)
    (upload,) = service.http.get("/datasets").json()["data"]
    assert [sweep["spec"][name] for name in ("name", "dataset_id")] == ["notes", upload["id"]]
    assert sweep["space"] == {"target_modules": ["all-linear", ["q_proj", "v_proj"]]}


def test_a_sweep_is_watched_cancelled_and_deleted_and_its_best_trial_opened(page, service, visit, settings):
    body = {"spec": settings | {"name": MARKUP}, "space": {"rank": [2, 4, 8]}, "max_parallel": 1}
    service.http.post("/sweeps", json=body | {"prune": False}).raise_for_status()
    visit("/sweeps")
    page.get_by_role("link", name=MARKUP).click()
    expect(statuses := page.get_by_role("region", name="Trials").locator(".badge")).to_have_text(["Queued"])
    best = Run(service, service.store)
    best.do(jobs.heartbeat, 3600, progress={"eval_loss": 1.25, "held_out_curve": [[0.5, 2], [1, 1.25]]})
    best.do(jobs.complete)
    expect(statuses).to_have_text(["Best", "Queued"])
    expect(page.locator(".best-trial dd")).to_have_text(["1.250", "4"])
    page.get_by_role("group", name="Held-out loss of the trials").press("Home")
    expect(page.locator(".tip")).to_have_text("At 50%Trial 12.000")
    Run(service, service.store).do(jobs.fail, DataError(MARKUP))
    expect(statuses).to_have_text(["Best", "Failed", "Queued"])
    expect(page.locator(".cause")).to_have_text(MARKUP)
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("dialog", name=MARKUP).get_by_text("Cancel the sweep").click()
    expect(statuses).to_have_text(["Best", "Failed", "Cancelled"])

    page.get_by_role("link", name="Open the best").click()
    expect(page.locator("h1")).to_have_text(f"{MARKUP}, trial 1")
    page.go_back()
    expect(page.locator("h1")).to_have_text(MARKUP)
    page.get_by_role("button", name="Delete").click()
    page.get_by_label("Delete its trials too").check()
    page.get_by_text("Delete the sweep").click()
    expect(page.get_by_text("No sweeps yet")).to_be_visible()
    assert service.http.get("/projects").json()["data"] == []


def test_a_sweep_with_a_grader_shows_its_reward_here_and_in_the_command(
    page, service, visit, settings, command
):
    spec = settings | {"grader": {"type": "pattern", "pattern": "a"}}
    sweep = service.http.post("/sweeps", json={"spec": spec, "trials": 1, "prune": False}).json()["id"]
    visit(f"/sweeps/{sweep}")
    expect((trials := page.get_by_role("region", name="Trials")).locator(".badge")).to_have_text(["Queued"])
    run = Run(service, service.store)
    run.do(jobs.heartbeat, 3600, progress={"eval_loss": -0.75, "held_out_curve": [[0.5, -0.25], [1, -0.75]]})
    run.do(jobs.complete)
    expect(page.locator(".best-trial .figures > div").first).to_have_text("Held-out reward0.75")
    expect(trials.get_by_role("cell", name="0.75", exact=True)).to_be_visible()
    page.get_by_role("group", name="Held-out reward of the trials").press("Home")
    expect(page.locator(".tip")).to_have_text("At 50%Trial 10.25")
    assert "loss" not in page.locator("main").inner_text()
    visit("/sweeps")
    expect(page.get_by_role("region", name="Sweeps")).to_contain_text("reward 0.75")

    access = "--url", service.url, "--key", service.http.headers["Authorization"].split()[1]
    assert re.search(r"Held-out reward\s.* 0\.75\s", command("sweeps", "status", sweep, *access).out, re.S)
    assert "reward 0.75" in command("sweeps", "list", *access).out


def test_a_pruned_trial_says_why_and_leads_to_its_sweep(page, service, visit, settings):
    body = {"spec": settings | {"name": "Ranks"}, "space": {"rank": [2, 4]}, "max_parallel": 2}
    sweep = service.http.post("/sweeps", json=body).json()["id"]
    eventually(lambda: len(service.http.get("/projects", params={"status": "queued"}).json()["data"]) == 2)
    best, weak = Run(service, service.store), Run(service, service.store)
    curve = [[0.1, 2], [0.4, 1.5], [1, 1]]
    best.do(jobs.heartbeat, 3600, progress={"eval_loss": 1, "held_out_curve": curve})
    best.do(jobs.complete)
    eventually(lambda: service.http.get(f"/sweeps/{sweep}").json()["best"])
    weak.do(
        jobs.heartbeat,
        3600,
        progress={"phase": "training", "eval_loss": 5, "held_out_curve": [[0.1, 5], [0.4, 5]]},
    )
    eventually(lambda: service.http.get(f"/projects/{weak.id}").json()["phase"] == "cancelling")
    weak.do(jobs.requeue)
    visit(f"/projects/{weak.id}")
    expect(page.locator(".notice")).to_contain_text("(pruned) trial 2 early, as its held-out loss was worse")
    assert serious_faults(page) == []
    page.get_by_role("link", name="Open the sweep").click()
    expect(page.locator("h1")).to_have_text("Ranks")
    trial = service.http.get(f"/projects/{best.id}").json()["sweep_trial"]
    assert trial == {"sweep_id": sweep, "number": 1, "was_pruned": False}

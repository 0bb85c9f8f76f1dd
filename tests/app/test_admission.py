"""One key's costly requests are bounded, and do not hold up another key's."""

import asyncio
import time

import httpx
import pytest
from fastapi import APIRouter

from app import admission, api
from app.plans import logic as plans
from app.settings import Settings
from app.store import workers
from app.store.store import Store
from tests.support import tiny
from tests.support.costly import ENDLESS_LOOPS, SLOW_TO_MATCH, TURNS, short_rows
from tests.support.service import Service, eventually, gone, refusal
from tests.support.store import offer

pytestmark = pytest.mark.serving

CHECKER = "loraworks.process.checker"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    home = tmp_path_factory.mktemp("admission")
    with Service(home, tmp_path_factory.getbasetemp(), spare_trainer=False) as service:
        key = service.http.post("/keys", json={"name": "operator", "admin": True}).json()["key"]
        service.http = service.client(key)
        yield service


def user(service, name):
    return service.client(service.http.post("/keys", json={"name": name}).json()["key"])


@pytest.fixture(scope="module")
def dropped_rows(settings, tmp_path_factory):
    (path := tmp_path_factory.mktemp("rows") / "short.jsonl.gz").write_bytes(short_rows(10_000_000))
    return settings | {"dataset_path": str(path), "filter": {"min_chars": 20}}


def test_a_check_stops_when_its_caller_leaves(service, settings, dropped_rows):
    service.create(settings)
    checker = service.child(CHECKER)
    with pytest.raises(httpx.ReadTimeout):
        service.http.post("/projects", json=dropped_rows | {"name": "abandoned"}, timeout=1)
    eventually(lambda: gone(checker), 20)  # one that finishes its check stays for the next
    assert service.http.get("/projects?search=abandoned").json()["data"] == []


def test_a_keys_slow_checks_wait_for_one_another_and_not_for_another_keys(service, settings, dropped_rows):
    careless, other = user(service, "careless"), user(service, "other")

    async def flood():
        async with httpx.AsyncClient(
            base_url=careless.base_url, headers=careless.headers, timeout=None, trust_env=False
        ) as http:
            # More than the API has threads.
            slow = [asyncio.create_task(http.post("/projects", json=dropped_rows)) for _ in range(60)]
            await asyncio.wait(slow, return_when=asyncio.FIRST_COMPLETED)
            response = await asyncio.to_thread(other.post, "/projects", json=settings)
            answered = [request.result().status_code for request in slow if request.done()]
            for request in slow:
                request.cancel()
            await asyncio.wait(slow)
            return response.status_code, answered

    status, answered = asyncio.run(flood())
    assert status == 201
    assert len(answered) < 20  # in a shared queue, at least 20 would have had to make way for it
    assert set(answered) == {201}  # reading every row would have found that none is left


def test_a_check_that_has_no_clock_of_its_own_is_ended(service, settings, tmp_path):
    (path := tmp_path / "blank.jsonl.gz").write_bytes(short_rows(10_000_000, " "))
    earlier = len((log := service.home / "serve.log").read_text())
    service.create(settings | {"evaluations": [{"kind": "perplexity", "path": str(path)}]})
    assert "A data check did not finish" in log.read_text()[earlier:]


def test_a_slow_pattern_is_refused_at_creation(service, settings, tmp_path):
    path = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "when", "completion": "at nine " * 9}])
    evaluations = [{"kind": "exact_match", "path": path, "answer_pattern": SLOW_TO_MATCH}]
    response = service.http.post("/projects", json=settings | {"evaluations": evaluations})
    assert "did not finish within" in refusal(response, 422)["message"]


def test_an_endless_template_fails_its_job_on_the_first_attempt(service, settings):
    failed = service.wait(service.run(settings | {"chat_template": ENDLESS_LOOPS + TURNS}), "failed")
    assert (failed["attempt"], failed["error_code"]) == (1, "invalid_spec")
    assert "chat template is too slow" in failed["error_message"]


def test_a_specs_size_is_limited_however_it_is_built_up(service, settings):
    huge = settings | {"sample_prompts": ["a" * 200_000] * 16}
    assert "limit of 512" in refusal(service.http.post("/projects", json=huge), 413)["message"]
    project = service.create(settings | {"system_prompt": "a" * 100_000})
    more = {"sample_prompts": ["b" * 200_000]}
    for response in (
        service.http.patch(f"/projects/{project}", json=more),
        service.http.post(f"/projects/{project}/clone", json=more),
    ):
        assert refusal(response, 413)["param"] == "sample_prompts"


def test_pages_of_large_specs_are_cut_short_and_still_list_every_project(service, settings):
    http = user(service, "wordy")
    large = settings | {"sample_prompts": ["a" * 120_000] * 2}
    created = [http.post("/projects", json=large).json()["id"] for _ in range(20)]
    first = http.get("/projects")
    assert len(first.content) < 4.5 * 2**20
    assert first.json()["has_more"]
    second = http.get("/projects", params={"after": first.json()["data"][-1]["id"]})
    assert not second.json()["has_more"]
    assert [each["id"] for page in (first, second) for each in page.json()["data"]] == created[::-1]
    jobs = http.get(f"{service.url}/v1/fine_tuning/jobs").json()
    assert [each["id"] for each in jobs["data"]] == created[::-1]


def test_every_list_that_an_ordinary_key_can_ask_for_is_queued():
    routers = [each for each in vars(api).values() if isinstance(each, APIRouter)]
    lists = [
        route
        for router in routers
        for route in router.routes
        if "has_more" in getattr(route.response_model, "model_fields", ())
    ]
    queued = {
        r.name for r in lists if isinstance(r, admission.AdmittedRoute) and r.endpoint in admission._queue_of
    }
    # The first two are an admin's, and the last is as short as the list of the pool's kinds of device.
    assert {route.name for route in lists} - queued == {"list_keys", "list_workers", "list_device_sizes"}


def test_a_keys_many_waits_for_plans_read_the_database_as_often_as_two(
    settings, tmp_path, tmp_path_factory, monkeypatch
):
    store = Store.open(Settings(home=tmp_path, data_roots=[tmp_path_factory.getbasetemp()]))
    store.database.migrate()
    with store.database.write() as session:  # with no worker, a plan would not be waited for
        workers.register(session, "idle", offer().devices, 3600)
    describe, reads = plans.describe, []

    def counted(*arguments):
        reads.append(time.monotonic())
        return describe(*arguments)

    monkeypatch.setattr(plans, "describe", counted)

    async def wait_for_plans():
        transport = httpx.ASGITransport(api.create_app(store))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            asked = [http.post("/api/v1/plans", json=settings, params={"wait": 3}) for _ in range(12)]
            return {response.status_code for response in await asyncio.gather(*asked)}

    assert asyncio.run(wait_for_plans()) == {202}
    store.database.engine.dispose()
    assert 12 < len(reads) <= 12 + 2 * (1 + (reads[-1] - reads[0]) / 0.25)

import itertools

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.runs import Run, line
from tests.support.servers import free_ports
from tests.support.service import Service
from tests.support.store import Store

_USERS = itertools.count(1)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)  # as for any action; 5 seconds is too little on a busy machine
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, service):
    """The test fails on any message in the console but for `page.refusals`, and on any request elsewhere."""
    faults = []
    # Without a GPU, drawing a spinner takes much of a core.
    with browser.new_context(base_url=service.url, reduced_motion="reduce") as context:
        page = context.new_page()
        page.refusals = []
        page.on(
            "console",
            lambda said: said.type == "verbose" or faults.append(f"{said.text} {said.location['url']}"),
        )
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        own = (f"{service.url}/", f"blob:{service.url}/", "data:image/")
        context.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        yield page
    unexpected = [fault for fault in faults if not any(refusal in fault for refusal in page.refusals)]
    assert not unexpected, "\n".join(unexpected)


@pytest.fixture
def no_data_reports(page):
    """Leaves the form's data reports unanswered, since each imports torch. test_journey.py has real ones."""
    page.route("**/data-reports", lambda route: None)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A service with keys and no worker."""
    home, (port,) = tmp_path_factory.mktemp("pages"), free_ports(1)  # one that it keeps over a restart
    with (
        Service(home, tmp_path_factory.getbasetemp(), "--no-worker", "--port", str(port)) as service,
        Store(home, None) as service.store,
    ):
        service.key = service.http.post("/keys", json={"name": "operator", "admin": True}).json()["key"]
        yield service


@pytest.fixture
def user():
    """A new key's name. Every page shows it once it has loaded, so it has no word that a test looks for."""
    return f"staff-{next(_USERS)}"


@pytest.fixture
def visit(page, service, user):
    """Opens a page as a new user, whom `service.http` then is too."""
    key = service.client(service.key).post("/keys", json={"name": user}).json()["key"]
    service.http = service.client(key)

    def visit(path, key=key):
        if page.url == "about:blank":
            page.add_init_script(f"localStorage.setItem('loraworks.key', '{key}')")
        page.goto(f"/#{path}")

    return visit


@pytest.fixture
def start(service, settings, visit):
    def start(steps=30, **changes):
        service.run(settings | changes)
        run = Run(service, service.store)
        run.steps([line(step) for step in range(1, steps + 1)])
        return run

    return start

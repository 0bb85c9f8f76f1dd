"""`loraworks.Client` and the commands on it, against a real service."""

import io
import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import loraworks
from loraworks.errors import ConflictError, NotFoundError
from tests.chat.stock import greedy, talkative, user
from tests.support import tiny
from tests.support.service import Service

pytestmark = pytest.mark.serving


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("client"), tmp_path_factory.getbasetemp()) as service:
        yield service


@pytest.fixture(scope="module")
def settings(settings, tmp_path_factory):
    return settings | {"base_model": talkative(tmp_path_factory.mktemp("base"))}


@pytest.fixture
def client(service, monkeypatch):
    monkeypatch.setenv("LORAWORKS_URL", service.url)
    with loraworks.Client() as client:
        yield client


@contextmanager
def lossy_proxy(url):
    """The service does every request, but the first answer to each is lost, cut short or a 502."""
    seen = set()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            answer = httpx.request(
                self.command, url + self.path, content=body, headers=dict(self.headers), trust_env=False
            )
            first = self.path not in seen
            seen.add(self.path)
            if first and self.path.endswith("/projects"):
                return
            cut = first and self.path.endswith(".safetensors")
            self.send_response(502 if first and not cut else answer.status_code)
            self.send_header("content-length", str(len(answer.content)))
            self.end_headers()
            self.wfile.write(answer.content[:100] if cut else answer.content)

        do_GET = do_POST = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_lost_answers_make_nothing_twice(service, client, settings, tmp_path, capsys):
    with lossy_proxy(service.url) as url:
        lossy = loraworks.Client(url)
        project = lossy.start(lossy.create(settings, name="once"))
        assert lossy.wait(project)["steps"] == 8
        (file,) = lossy.download(project, tmp_path, "lora_model.safetensors")
    assert "completed: step 8/8" in capsys.readouterr().err
    assert file.read_bytes() == (service.output(project.id) / file.name).read_bytes()
    assert [(each.name, each.status, each.rank) for each in client.projects()] == [("once", "completed", 4)]
    assert [each["id"] for each in client.request("GET", "/datasets")["data"]] == [project.dataset_id]


def test_the_services_errors_are_raised_as_ours(client, settings, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"messages": [{"role": "agent", "content": "Hi"}]}\n')
    with pytest.raises(loraworks.DataError, match=r"bad\.jsonl line 1"):
        client.create(settings, dataset_path=tmp_path / "bad.jsonl")
    with pytest.raises(loraworks.DataError, match="is a folder"):
        client.upload(tmp_path)
    with pytest.raises(loraworks.DataError, match="Cannot read"):
        client.upload(tmp_path / "missing.jsonl")
    for name in ("proj-0", "..", "", "a/../../datasets", "?"):
        with pytest.raises(NotFoundError):
            client.get(name)
    project = client.create(settings, target_modules=["nowhere"])
    with pytest.raises(ConflictError, match="not been started"):
        client.wait(project)
    with pytest.raises(TimeoutError):
        client.wait(client.start(project), timeout=0)
    with pytest.raises(loraworks.SpecError, match="nowhere"):
        client.wait(project, progress=False)


def test_the_commands(service, client, command, settings, tmp_path, monkeypatch):
    project = client.start(client.create(settings, name="[bold]\x1b[2J")).id
    followed = command("logs", project, "--follow").out
    assert followed == (service.output(project) / "train.log").read_text()
    assert "Finished" in followed
    assert [each["line"] for each in command("logs", project, "--json").lines()] == followed.splitlines()

    waiting = client.start(client.create(settings, device="mps")).id
    assert "No worker has 1 mps" in command("status", waiting).out
    assert json.loads(command("cancel", waiting, "--json").out)["status"] == "cancelled"
    assert command("cancel", project).status == 2
    assert [each["id"] for each in json.loads(command("list", "--json", "--limit", 2).out)] == [
        waiting,
        project,
    ]
    listed = command("list", "--status", "completed").out
    assert project in listed and waiting not in listed and "[bold]\ufffd[2J" in listed
    assert json.loads(command("status", project, "--json").out)["current_step"] == 8

    monkeypatch.chdir(tmp_path)
    assert f"{project}/report.json" in json.loads(command("download", project, "--json").out)
    assert tiny.same_tensors(tiny.adapter(tmp_path / project), tiny.adapter(service.output(project)))
    assert command("download", project, "adapter", "--output", "a").status == 0
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["adapter"]
    assert "It has adapter, " in command("download", project, "adaptor").err

    base, adapter = settings["base_model"], tmp_path / "a/adapter"
    (said,) = command("chat", project, "tea", "--base", "--max-tokens", 12, "--json").lines()
    assert said["content"] == greedy(base, adapter, user("tea"), tuned=False)
    monkeypatch.setattr(sys, "stdin", io.StringIO("tea\n\nbun\n"))
    first, second = command("chat", project, "--max-tokens", 12, "--json").lines()
    assert second["content"] == greedy(base, adapter, [*user("tea"), first, *user("bun")])


def test_a_clone_trains_with_the_changed_settings(client, command, settings, tmp_path):
    project = client.create(settings).id
    done = command("clone", project, "--set", "max_steps=2", "--output", tmp_path)
    assert done.status == 0, done.err
    assert len(tiny.losses(tmp_path)) == 2
    assert (client.get(done.out.strip()).rank, client.get(project).status) == (settings["rank"], "created")
    refused = command("clone", project, "--set", "rnk=2")
    assert refused.status == 2 and 'Did you mean "rank"' in refused.err


def test_a_restart_is_waited_out_but_a_wrong_address_is_not(tmp_path):
    with Service(tmp_path, tmp_path, "--no-worker") as first:
        client = loraworks.Client(first.url)
        assert list(client.projects()) == []
    with pytest.raises(loraworks.LoraworksError, match="No service answers"):
        loraworks.Client(first.url).get("proj-0")
    again, port = [], first.url.rpartition(":")[2]
    starting = threading.Thread(
        target=lambda: again.append(Service(tmp_path, tmp_path, "--no-worker", "--port", port))
    )
    starting.start()
    try:
        assert list(client.projects()) == []
    finally:
        starting.join()
        again[0].__exit__()


def test_the_client_imports_no_torch_and_nothing_of_the_service():
    script = (
        "import sys, loraworks; loraworks.Client(); print({'torch', 'transformers', 'app'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"

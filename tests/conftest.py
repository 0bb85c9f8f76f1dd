import os

# One thread everywhere, so that results are equal bit for bit between processes.
os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
for name in [name for name in os.environ if name.startswith("LORAWORKS_")]:
    del os.environ[name]

import gc  # noqa: E402
import json  # noqa: E402
import logging  # noqa: E402
import shutil  # noqa: E402
import sys  # noqa: E402
from collections import Counter  # noqa: E402
from types import SimpleNamespace  # noqa: E402

import pytest  # noqa: E402

from loraworks.run.preload import preload_libraries  # noqa: E402

preload_libraries()

from tests.support import classifier, servers, service, tiny  # noqa: E402

# Where the package is not installed, `make gpu` puts the command on the PATH.
service.LORAWORKS = shutil.which(service.LORAWORKS) or shutil.which("loraworks") or service.LORAWORKS


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cuda", "cpu"], default="cuda", help="where the tests in tests/gpu train"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """In a parallel run, start the longest files first, so that no core waits for another at the end."""
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        with_long_test = {item.path for item in items if item.get_closest_marker("timeout")}
        items.sort(key=lambda item: (item.path not in with_long_test, -counts[item.path], item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test whose program is not installed is skipped, except in CI."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(servers.Missing) and not os.environ.get("CI"):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(call.excinfo.value))
    return report


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with servers.PgBouncer(postgres) as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with servers.Redis() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with servers.S3() as server:
        yield server


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def new_database(request, tmp_path_factory):
    """A function that gives the URL of an empty database."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('database')}/test.db"


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    os.environ["LORAWORKS_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """A job collects garbage several times. As in a trainer, that should not walk all that was imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "chat.jsonl", tiny.conversations(44))


@pytest.fixture(scope="session")
def settings(llama, dataset):
    """A short fp32 run with its split pinned."""
    return {
        "base_model": llama,
        "dataset_path": dataset,
        "device": "cpu",
        "mixed_precision": "no",
        "rank": 4,
        "batch_size": 8,
        "max_steps": 8,
        "learning_rate": 0.01,
        "micro_batch_tokens": 128,
    }


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory):
    return classifier.train(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def command(capsys, monkeypatch):
    """Run the `loraworks` command in this process."""
    from app.cli.main import main  # imported here, so that the GPU tests need none of the service's packages

    logger = logging.getLogger("loraworks")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["loraworks", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(
            status=ended.value.code, out=out, err=err, lines=lambda: [json.loads(x) for x in out.splitlines()]
        )

    return run

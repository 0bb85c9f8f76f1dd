"""The compose files, as Docker Compose reads them. No image is built."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from app.settings import load_settings
from tests.servers import program

ROOT = Path(__file__).parents[1]
PASSWORDS = {"POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two"}


def compose(*files, **variables):
    command = [program("docker-compose", "docker-compose"), "--env-file", os.devnull]
    command += [word for file in ("docker-compose.yml", *files) for word in ("-f", file)]
    return subprocess.run(
        [*command, "config", "--format", "json"], cwd=ROOT, env=variables, capture_output=True, text=True
    )


@pytest.mark.parametrize("given", PASSWORDS)
def test_there_is_no_default_password(given):
    done = compose(**{given: "one"})
    assert done.returncode
    assert (PASSWORDS.keys() - {given}).pop() in done.stderr


def test_only_the_api_is_published_and_every_service_is_checked(monkeypatch):
    services = json.loads(compose(**PASSWORDS).stdout)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["api"]
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]
    for name, value in services["worker"]["environment"].items():
        monkeypatch.setenv(name, value or "")
    settings = load_settings()
    assert (settings.storage_url, settings.secrets()[:2]) == ("/storage", ["one", "two"])


def test_the_gpu_override_builds_for_cuda_and_asks_for_gpus():
    services = json.loads(compose("docker-compose.gpu.yml", **PASSWORDS).stdout)["services"]
    for service in (services["worker"], services["inference"]):
        assert service["build"]["args"] == {"DEVICE": "cuda"}
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import loraworks
from loraworks.system.process_tree import kill_tree
from tests.support import tiny


@pytest.fixture(scope="session")
def job(settings, tmp_path_factory):
    """45 examples leave 41 to train on, so the sixth step has one example for two ranks."""
    path = tiny.write_jsonl(tmp_path_factory.mktemp("odd") / "chat.jsonl", tiny.conversations(45))
    return settings | {"dataset_path": path, "dropout": 0.2, "eval_steps": 2, "micro_batch_tokens": 64}


@pytest.fixture(scope="session")
def assert_as_on_one_device(tmp_path_factory):
    references = {}

    def figures(output):
        keys = "step", "loss", "grad_norm", "tokens", "eval_loss"
        return [line.get(key, 0) for line in tiny.read_jsonl(output / "metrics.jsonl") for key in keys]

    def check(job, output, tolerance=1e-4, floor=1e-12):
        if (key := json.dumps(job, sort_keys=True)) not in references:
            references[key] = tmp_path_factory.mktemp("one")
            loraworks.train(job, references[key])
        assert figures(output) == pytest.approx(figures(references[key]), rel=tolerance, abs=floor)
        return references[key]

    return check


@pytest.fixture(scope="session")
def torchrun():
    """Runs a launcher for each command, as that many nodes on loopback."""

    def run(*commands, ranks_each):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks_each}"]
        launcher += [f"--nnodes={len(commands)}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        nodes = [
            subprocess.Popen(
                [*launcher, f"--node-rank={node}", *map(str, command)], stdout=subprocess.PIPE, text=True
            )
            for node, command in enumerate(commands)
        ]
        try:
            printed = [node.communicate()[0] for node in nodes]
        finally:
            for node in nodes:
                kill_tree(node)
        assert [node.returncode for node in nodes] == [0] * len(nodes)
        return printed

    return run


@pytest.fixture(scope="session")
def run_cases(torchrun):
    """Gives, for each case, what each of two ranks saw. Its output is in `folder / name`."""

    def run(folder, cases):
        (folder / "cases.json").write_text(json.dumps(cases))
        torchrun([Path(__file__).with_name("cases_on_ranks.py"), folder], ranks_each=2)
        assert not (folder / "elsewhere").exists()
        return {n: [json.loads((folder / f"{n}-{r}.json").read_text()) for r in (0, 1)] for n in cases}

    return run

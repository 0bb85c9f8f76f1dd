"""How soon a job's first step ends, and how long a poll and a cancel take while it trains.

python benchmarks/poll_latency.py
"""

import argparse
import statistics
import time

from app.cli.demo import EXAMPLES, own_service
from loraworks import Client, Spec
from loraworks.config_file import read_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--polls", type=int, default=2000)
    polls = parser.parse_args().polls
    spec = Spec.parse(read_config(EXAMPLES / "ferry.yaml") | {"max_steps": 100_000, "compile": False})

    with own_service(spec) as url:
        client = Client(url)
        time.sleep(15)  # an idle worker has had time for its imports
        started = time.perf_counter()
        project = f"/projects/{client.start(client.create(spec)).id}"

        def wait_for(field: str, value: object) -> None:
            while (now := client.request("GET", f"{project}/progress"))[field] != value:
                if now["status"] == "failed":
                    raise SystemExit(now["error_message"])
                time.sleep(0.01)

        wait_for("current_step", 1)
        print(f"The first step ended {time.perf_counter() - started:.1f} s after the upload began.")
        times = []
        for _ in range(polls):
            started = time.perf_counter()
            now = client.request("GET", f"{project}/progress")
            times.append((time.perf_counter() - started) * 1000)
            time.sleep(0.01)
        cuts = statistics.quantiles(times, n=100)
        print(f"{polls} polls, up to step {now['current_step']} of a job that is {now['status']}:")
        print(f"median {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms, worst {max(times):.1f} ms")

        for phase in ("training", "starting", "preparing", "checking", "planning", "evaluating"):
            if phase != "training":
                project = f"/projects/{client.start(client.create(spec)).id}"
            wait_for("phase", phase)
            started = time.perf_counter()
            client.request("POST", f"{project}/cancel")
            wait_for("status", "cancelled")
            print(f"cancel while {phase}: {time.perf_counter() - started:.2f} s until the trainer is gone")


if __name__ == "__main__":
    main()

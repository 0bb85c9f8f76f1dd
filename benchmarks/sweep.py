"""What a sweep of 8 learning rates costs, in single runs, and how good its pick is beside the full grid's.

    python -m benchmarks.sweep CONFIG [--set KEY=VALUE ...] [--grid FILE]

Each time is the wall time of a whole command. The grid, which is the same sweep with no pruning, is not
timed. It runs first, and so fills the token cache. The single run is at the learning rate that the sweep
picked. Exits with 1 if the sweep costs over 3 single runs, or if its pick's held-out loss is over 1% above
the grid's best.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import LORAWORKS

RATES = "5e-5,1e-4,2e-4,4e-4,8e-4,1.6e-3,3.2e-3,6.4e-3"
MAX_COST, MAX_EXCESS = 3, 0.01


def seconds_of(*arguments: object) -> float:
    started = time.monotonic()
    done = subprocess.run([*LORAWORKS, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rates", default=RATES, help="the learning rates, separated by commas")
    parser.add_argument(
        "--grid", type=Path, help="the sweep.json of a grid that has been run on this machine"
    )
    asked = parser.parse_args()
    job = [asked.config, *(f"--set={each}" for each in asked.set)]
    sweep = ["sweep", *job, f"--vary=learning_rate={asked.rates}", f"--trials={asked.rates.count(',') + 1}"]

    with tempfile.TemporaryDirectory() as folder:
        if not asked.grid:
            seconds_of(*sweep, "--no-prune", "--output", f"{folder}/grid")
        grid = json.loads((asked.grid or Path(folder, "grid/sweep.json")).read_text())
        sweep_seconds = seconds_of(*sweep, "--output", f"{folder}/sweep")
        pruned = json.loads(Path(folder, "sweep/sweep.json").read_text())
        rate = pruned["best"]["settings"]["learning_rate"]
        single_seconds = seconds_of("train", *job, f"--set=learning_rate={rate}", "--output", f"{folder}/one")
        single = json.loads(Path(folder, "one/report.json").read_text())

    completed = (trial for trial in grid["trials"] if trial["status"] == "completed")
    whole = {trial["settings"]["learning_rate"]: trial["eval_loss"] for trial in completed}
    print("trial  learning rate  in the sweep       held-out loss in the grid")
    for trial in pruned["trials"]:
        own, share = trial["settings"]["learning_rate"], trial["curve"][-1][0] if trial["curve"] else 0
        print(f"{trial['number']:<7}{own:<15g}{trial['status']:<10}{share:<9.0%}{whole.get(own)}")
    cost, excess = sweep_seconds / single_seconds, whole[rate] / min(whole.values()) - 1
    print(
        f"A single run takes {single_seconds:.1f} s, of which its steps take {single['step_seconds']:.1f} s."
    )
    print(f"The sweep takes {sweep_seconds:.1f} s, or {cost:.2f} single runs.")
    print(f"In the grid, the pick, {rate:g}, has a held-out loss {excess:.2%} above the best.")
    print(f"Its loss equals the single run's: {single['eval_loss_after'] == pruned['best']['eval_loss']}.")
    sys.exit(cost > MAX_COST or excess > MAX_EXCESS)


if __name__ == "__main__":
    main()

"""A step's time and the peak of memory, loraworks at its defaults against hand-tuned TRL.

    python -m benchmarks.versus_trl DATA [gsm8k] [banking77] [wikitext] [no-bf16] [quality]

Needs `pip install ".[bench]"`.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import runs
from benchmarks.workloads import workloads

HELD_OUT = 100


def speed(name: str, spec: dict[str, Any]) -> None:
    job, results = runs.same_job(spec, "trl"), {"loraworks": runs.ours(spec)}
    results["TRL"] = runs.peer(job)
    try:
        results["TRL, with our allocator settings"] = runs.peer(job, **runs.OUR_ALLOCATOR)
    except runs.Failed as failure:
        print(f"TRL with our allocator settings failed: {str(failure).strip().splitlines()[-1:]}")
    if name == "gsm8k":
        half = results["TRL"].peak_bytes // 2
        results[f"loraworks, limited to {half >> 20:,} MiB"] = runs.ours(spec | {"memory_limit": half})
    runs.print_table(results)
    report = results["loraworks"].report
    print(f"{report['tokens']:,} tokens; passes of up to {report['plan']['micro_batch_tokens']}.")


def without_bf16(spec: dict[str, Any]) -> None:
    """As on a CPU with AVX2 alone, and with no compiler."""
    spec = spec | {"mixed_precision": "no", "max_steps": 4}
    older = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "CXX": "/nonexistent"}
    fast = runs.ours(spec | {"compile": True}, **older)
    runs.print_table({"fast path": fast, "plain path": runs.ours(spec | {"fast_path": False}, **older)})
    print(fast.report["notes"][-1])


def quality(spec: dict[str, Any]) -> None:
    """Held-out loss after 100 steps, on the first of GSM8K's test questions."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        Path(spec["dataset_path"]).with_name("test.jsonl").open() as test,
    ):
        (held_out := Path(scratch, "held_out.jsonl")).write_text("".join(islice(test, HELD_OUT)))
        spec = spec | {"max_steps": 100, "eval_dataset_path": str(held_out), "eval_steps": 100}
        job = runs.same_job(spec, "trl") | {"held_out": runs.sequences(spec, str(held_out), HELD_OUT)}
        # The allocator's settings change no result, and save TRL some minutes.
        results = {"TRL, with our allocator settings": runs.peer(job, **runs.OUR_ALLOCATOR)}
        print(json.dumps(results["TRL, with our allocator settings"].report), flush=True)
        results = {"loraworks": runs.ours(spec, LORAWORKS_HOME=scratch)} | results  # with no kernel cached
    runs.print_table(results)
    for name, run in results.items():
        print(f"{name}: held-out loss {run.report['eval_loss_after']:.4f}")
    print(f"Before training it was {results['loraworks'].report['eval_loss_before']:.4f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with gsm8k/, banking77/ and wikitext-2/")
    parser.add_argument("which", nargs="*")
    arguments = parser.parse_args()
    jobs, others = workloads(arguments.data), {"no-bf16": without_bf16, "quality": quality}
    for name in arguments.which or [*jobs, *others]:
        print(f"\n{name}", flush=True)
        if name in others:
            others[name](jobs["gsm8k"])
        else:
            speed(name, jobs[name])


if __name__ == "__main__":
    main()

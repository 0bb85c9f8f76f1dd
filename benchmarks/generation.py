"""The batched generator, on SmolLM2.

    python -m benchmarks.generation DATA chat        16 at once, against the code that answered one by one
    python -m benchmarks.generation DATA evaluation  `exact_match`, against transformers' batched `generate`

The first needs the git history.
"""

import argparse
import csv
import io
import json
import shutil
import subprocess
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import loraworks
from benchmarks.runs import MODEL
from benchmarks.workloads import workloads
from loraworks.data.tokens.tokenizing import Prompt
from loraworks.devices.selection import PRECISIONS
from loraworks.evaluation.metrics import FileEvaluation
from loraworks.inference.loading import load_text_model, trained_vocabulary
from loraworks.models.description import ExportDescription
from tests.support.service import Service

REPOSITORY = Path(__file__).parents[1]
ONE_BY_ONE = "2595c92"  # the last commit that answered one chat at a time
CHATS, CHAT_TOKENS = 16, 96
BRIEF = {"mixed_precision": "no", "learning_rate": 1e-3, "max_steps": 4}
PEER_BATCH_SIZES = (32, 64, 128)


def gsm8k(data: Path, count: int) -> list[tuple[str, str]]:
    rows = map(json.loads, (data / "gsm8k/test.jsonl").read_text().splitlines()[:count])
    return [(row["question"], row["answer"]) for row in rows]


def banking77(data: Path, count: int) -> list[tuple[str, str]]:
    with (data / "banking77/test.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [(row["text"], row["category"]) for row in rows[:: len(rows) // count][:count]]


def ask(service: Service, chat: tuple[str, str], max_tokens: int = CHAT_TOKENS) -> tuple[str, int]:
    model, question = chat
    body = {"model": model, "messages": [{"role": "user", "content": question}]}
    body |= {"temperature": 0, "max_tokens": max_tokens}
    answer = service.http.post(f"{service.url}/v1/chat/completions", json=body, timeout=900)
    completion = answer.raise_for_status().json()
    return completion["choices"][0]["message"]["content"], completion["usage"]["completion_tokens"]


def cpu_seconds(service: Service) -> float:
    api = psutil.Process(service.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (api, *api.children(recursive=True)))


def measure_chat(data: Path, folder: Path) -> None:
    archive = subprocess.check_output(["git", "archive", ONE_BY_ONE], cwd=REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "code", filter="data")
    (home := folder / "home").mkdir()
    with Service(home, data) as service:
        projects = [service.run(workloads(data)["gsm8k"] | BRIEF | {"seed": seed}) for seed in (1, 2)]
        for project in projects:
            loraworks.Client(service.url).wait(project)
    chats = [(projects[number % 2], question) for number, (question, _) in enumerate(gsm8k(data, CHATS))]

    print("| | tokens | seconds | ratio of speeds | CPU seconds | ratio | answers equal to the first row's |")
    print("|---" * 7 + "|")
    first = None
    for name, code, callers in [
        (f"Commit {ONE_BY_ONE}, {CHATS} at once", folder / "code", CHATS),
        (f"Today, {CHATS} at once", REPOSITORY, CHATS),
        ("Today, one after another", REPOSITORY, 1),
    ]:
        # A new service for each row, so that none finds its prompts in the prefix cache.
        copy = shutil.copytree(home, Path(tempfile.mkdtemp(dir=folder), "home"))
        with Service(copy, data, "--no-worker", PYTHONPATH=code) as service:
            for project in projects:
                ask(service, (project, "Hello."), max_tokens=4)
            with ThreadPoolExecutor(callers) as threads:
                started, used = time.perf_counter(), cpu_seconds(service)
                answers = list(threads.map(partial(ask, service), chats))
                seconds, used = time.perf_counter() - started, cpu_seconds(service) - used
        tokens = sum(count for _, count in answers)
        first = first or (answers, tokens / seconds, tokens / used)
        equal = sum(ours == theirs for ours, theirs in zip(answers, first[0], strict=True))
        times = (
            f"{seconds:.1f} | {tokens / seconds / first[1]:.1f} | {used:.1f} | {tokens / used / first[2]:.1f}"
        )
        print(f"| {name} | {tokens:,} | {times} | {equal} |", flush=True)


def time_evaluation(run: Path, job: dict[str, Any], evaluation: dict[str, Any]) -> float:
    """Time one model's evaluation, from its rows to its score."""
    description = ExportDescription.read(run)
    spec = description.applied_to(loraworks.Spec.parse(job | {"evaluations": [evaluation]}))
    vocabulary = trained_vocabulary(description)
    text_model = load_text_model(description, spec, vocabulary, torch.device("cpu"))
    text_model.generate([Prompt([1, 2, 3])], 2)  # reads the weights from the disk
    started = time.perf_counter()
    FileEvaluation(spec, spec.evaluations[0], vocabulary, [], {}).run(text_model)
    return time.perf_counter() - started


def time_generate(
    run: Path, conversations: list[Any], max_new_tokens: int, batch_size: int, dtype: torch.dtype
) -> float:
    """Time a plain script at its best: the adapter is merged, and the prompts are sorted by length."""
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model = PeftModel.from_pretrained(base, run / "adapter").merge_and_unload()
    tokenizer = AutoTokenizer.from_pretrained(run / "adapter", padding_side="left")
    stops = GenerationConfig.from_pretrained(run / "adapter").eos_token_id
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2)
    started = time.perf_counter()
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    prompts.sort(key=len)
    for first in range(0, len(prompts), batch_size):
        batch = tokenizer.pad({"input_ids": prompts[first : first + batch_size]}, return_tensors="pt")
        ids = model.generate(**batch, do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stops)
        tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return time.perf_counter() - started


def measure_evaluation(data: Path, folder: Path) -> None:
    print("| data | rows | dtype | `exact_match`, seconds | `generate`, seconds | its batch size | ratio |")
    print("|---" * 7 + "|")
    for name, rows, most in [("gsm8k", gsm8k(data, 64), 96), ("banking77", banking77(data, 128), 16)]:
        # With no list of labels in the system prompt, which the prefix cache would make nearly free.
        job = workloads(data)[name] | BRIEF | {"system_prompt": None}
        loraworks.train(job, run := folder / name)
        asked = [[{"role": "user", "content": question}] for question, _ in rows]
        with (exam := folder / f"{name}.jsonl").open("w") as file:
            for turns, (_, answer) in zip(asked, rows, strict=True):
                print(json.dumps({"messages": [*turns, {"role": "assistant", "content": answer}]}), file=file)
        evaluation = {"kind": "exact_match", "path": str(exam), "max_new_tokens": most}
        for precision in ("no", "bf16"):
            ours, dtype = (
                time_evaluation(run, job | {"mixed_precision": precision}, evaluation),
                PRECISIONS[precision],
            )
            sizes = [size for size in PEER_BATCH_SIZES if size <= len(rows)]
            theirs, size = min((time_generate(run, asked, most, size, dtype), size) for size in sizes)
            figures = f"{ours:.1f} | {theirs:.1f} | {size} | {theirs / ours:.2f}"
            print(f"| {name} | {len(rows)} | {dtype} | {figures} |", flush=True)


def main() -> None:
    measures = {"chat": measure_chat, "evaluation": measure_evaluation}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of public datasets")
    parser.add_argument("what", choices=measures)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[arguments.what](arguments.data.absolute(), Path(folder))


if __name__ == "__main__":
    main()

"""The data report: what was read, what was left out and why, and what will be trained."""

import json
from itertools import groupby
from typing import Any

import numpy as np

from loraworks.data.prepare import PreparedData
from loraworks.data.readers.rows import dataset_report
from loraworks.data.records.record import IGNORED
from loraworks.data.sampling.held_out import wanted_count
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.tokenizing import resolve_lengths

FORMAT = 1
_SAMPLES, _SAMPLE_CHARS, _BINS = 3, 2000, 10


def data_report(data: PreparedData) -> dict[str, Any]:
    lengths, keys = data.lengths[data.train], data.column("key")
    truncated = int(data.column("truncated")[data.train].sum())
    longest, block = resolve_lengths(data.spec, data.vocabulary)
    report: dict[str, Any] = {
        "format_version": FORMAT,
        "datasets": [
            dataset_report(part.name, part.tokens.summary) | {"from_cache": part.from_cache}
            for part in data.parts
        ],
        "train_sequences": len(data.train),
        "held_out_sequences": len(data.held_out),
        "total_tokens": int(lengths.sum()),
        "trained_tokens": int(data.trained[data.train].sum()),
        "max_seq_length": longest,
        "block_size": block,
        "overlong": data.spec.overlong,
        "truncated": truncated,
        "truncated_share": truncated / len(lengths),
        "duplicates": _duplicates(data, keys),
        "held_out_overlap": int(np.isin(keys[data.held_out], keys[data.train]).sum()),
        "lengths": _lengths(lengths),
        "terminator": data.template.terminator if data.template else data.vocabulary.tokenizer.eos_token,
        "samples": [_sample(data, number) for number in _spread(data.train)],
    }
    return report | {"notes": _notes(data, report)}


def held_out_rows(data: PreparedData) -> dict[str, list[int]]:
    """Return each dataset's rows that have a held-out sequence, counted from 0."""
    rows, parts = data.column("row")[data.held_out], data.part_of(data.held_out)
    return {data.parts[part].name: np.unique(rows[parts == part]).tolist() for part in np.unique(parts)}


def _duplicates(data: PreparedData, keys: np.ndarray) -> int:
    """Rows that repeat an earlier one."""
    end = data.starts[len(data.spec.training_datasets())]
    rows = data.column("row")[:end]
    first_of_row = np.concatenate([[True], rows[1:] != rows[:-1]])
    first_of_row[data.starts[data.starts < end]] = True
    return int(first_of_row.sum()) - len(np.unique(keys[:end][first_of_row]))


def _lengths(lengths: np.ndarray) -> dict[str, Any]:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // _BINS + 1
    counts = np.bincount((lengths - low) // width)
    return {
        "min": low,
        "median": int(np.median(lengths)),
        "max": high,
        "histogram": [
            {"from": low + i * width, "to": low + (i + 1) * width - 1, "count": int(n)}
            for i, n in enumerate(counts)
        ],
    }


def _spread(numbers: np.ndarray) -> np.ndarray:
    return numbers[np.unique(np.linspace(0, len(numbers) - 1, _SAMPLES).astype(int))]


def _sample(data: PreparedData, number: int) -> dict[str, Any]:
    example, (dataset, row) = data.example(number), data.origin_of(number)
    segments = []
    tokens = zip(example.ids.tolist(), example.labels.tolist(), strict=True)
    for trained, run in groupby(tokens, key=lambda token: token[1] != IGNORED):
        text = data.vocabulary.tokenizer.decode(
            [token for token, _ in run], clean_up_tokenization_spaces=False
        )
        if len(text) > _SAMPLE_CHARS:
            text = f"{text[: _SAMPLE_CHARS // 2]} [...] {text[-_SAMPLE_CHARS // 2 :]}"
        segments.append({"text": text, "trained": trained})
    return {"dataset": dataset, "row": row, "segments": segments} | (
        {"labels": shown} if (shown := _labels(example)) else {}
    )


def _labels(example: Example) -> dict[str, str]:
    labels = (
        {"label": example.extras["label"]} if "label" in example.extras else example.extras.get("targets")
    )
    return {name: json.dumps(label, ensure_ascii=False)[:200] for name, label in (labels or {}).items()}


def _notes(data: PreparedData, report: dict[str, Any]) -> list[str]:
    notes = [*data.notes, *(note for dataset in report["datasets"] for note in dataset.pop("notes"))]
    notes += filter(None, (outputs.note() for outputs in data.heads))
    if data.template:
        notes += data.template.notes + data.template.notes_on(data.fallbacks_used)
        notes += [
            f"{part.name}: {note}" for part in data.parts for note in part.tokens.summary["differences"]
        ]
    if report["truncated"]:
        notes.append(
            f"{report['truncated']} sequence(s) were cut at max_seq_length, {report['max_seq_length']} "
            "tokens, and lose their end. Raise it, or set overlong=drop."
        )
    if report["held_out_overlap"]:
        notes.append(
            f"{report['held_out_overlap']} held-out sequence(s) are also in the training data, so held-out "
            "loss will look better than it is."
        )
    if data.stratified and len(data.held_out) < (wanted := wanted_count(len(data.lengths), data.spec)):
        notes.append(
            f"eval_fraction asks for {wanted:,} held-out example(s), but there are {len(data.held_out):,}, "
            "because every label keeps an example in training, and duplicates stay together. Add rows with "
            "the rare labels, or set eval_dataset_path."
        )
    elif not report["held_out_sequences"] and data.spec.eval_fraction:
        notes.append("There are too few distinct examples to hold any out, so there is no held-out loss.")
    return notes

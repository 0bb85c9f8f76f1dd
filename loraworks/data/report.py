"""The data report: what was read, what was left out and why, and what will be trained."""

import io
import json
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from loraworks.data.prepare import PreparedData
from loraworks.data.readers.rows import dataset_report
from loraworks.data.records.record import IGNORED
from loraworks.data.sampling.held_out import wanted_count
from loraworks.data.tokens.examples import Example
from loraworks.data.tokens.pictures import Picture, in_order
from loraworks.data.tokens.tokenizing import resolve_lengths
from loraworks.system.picture_data import data_url

FORMAT = 1
_SAMPLES, _SAMPLE_CHARS, _BINS = 3, 2000, 10
_SAMPLE_PICTURES, _THUMBNAIL_PIXELS = 8, 256**2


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
        "samples": [_sample(data, number) for number in _spread(data)],
    }
    if data.has_pictures:
        report["pictures"] = _pictures(data)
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


def _spread(data: PreparedData) -> np.ndarray:
    """Return the samples' numbers. If some training examples have pictures, a sample has."""
    spread = data.train[np.unique(np.linspace(0, len(data.train) - 1, _SAMPLES).astype(int))]
    if data.patches[spread].any():
        return spread
    return np.union1d(spread, data.train[data.patches[data.train] > 0][:1])


def _pictures(data: PreparedData) -> dict[str, int]:
    """Count the pictures of the training examples."""
    numbers = data.train[data.patches[data.train] > 0]
    shown = (in_order(each.ids, each.pictures) for each in map(data.example, numbers))
    found = [(picture.key, picture.layout.tokens) for pictures in shown for picture in pictures]
    return {
        "sequences": len(numbers),
        "distinct": len(dict(found)),
        "tokens": sum(tokens for _, tokens in found),
        "most_tokens": max(dict(found).values(), default=0),
    }


def _thumbnail(picture: Picture) -> dict[str, Any]:
    from loraworks.data.readers.pixels import load_upright

    load_upright(picture.file.read(), _THUMBNAIL_PIXELS).save(jpeg := io.BytesIO(), "JPEG")
    return {
        "name": picture.file.name.removeprefix("the picture ").strip('"'),
        **{name: getattr(picture.layout, name) for name in ("width", "height", "tokens")},
        "thumbnail": data_url(jpeg.getvalue()),
    }


def _decoded(data: PreparedData, ids: list[int]) -> str:
    decode = partial(data.vocabulary.tokenizer.decode, clean_up_tokenization_spaces=False)
    runs = ((is_picture, list(run)) for is_picture, run in groupby(ids, key=lambda token: token < 0))
    return "".join(f"[{len(run)} picture tokens]" if is_picture else decode(run) for is_picture, run in runs)


def _sample(data: PreparedData, number: int) -> dict[str, Any]:
    example, (dataset, row) = data.example(number), data.origin_of(number)
    segments = []
    tokens = zip(example.ids.tolist(), example.labels.tolist(), strict=True)
    for trained, run in groupby(tokens, key=lambda token: token[1] != IGNORED):
        text = _decoded(data, [token for token, _ in run])
        if len(text) > _SAMPLE_CHARS:
            text = f"{text[: _SAMPLE_CHARS // 2]} [...] {text[-_SAMPLE_CHARS // 2 :]}"
        segments.append({"text": text, "trained": trained})
    pictures = list(map(_thumbnail, in_order(example.ids, example.pictures)[:_SAMPLE_PICTURES]))
    optional = {"labels": _labels(example), "pictures": pictures}
    return {"dataset": dataset, "row": row, "segments": segments} | {k: v for k, v in optional.items() if v}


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
            f"tokens, and lose their end. Raise it, {'lower max_image_pixels, ' * data.has_pictures}or set "
            "overlong=drop."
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

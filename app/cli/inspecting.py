"""`loraworks data`: what a dataset is read as, and with a model, what is trained."""

import io
import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rich.text import Text

from app.cli import display
from loraworks.data.images.reader import image_readers
from loraworks.data.readers.rows import dataset_report
from loraworks.data.records.feedback import has_feedback, has_stray_labels, refuse_equal_labels
from loraworks.data.records.pictures import with_data_urls, with_picture_names
from loraworks.data.records.reader import RecordReader, record_readers
from loraworks.data.records.record import Record
from loraworks.errors import DataError, InputError
from loraworks.formats import outputs
from loraworks.hub.modality import is_diffusion
from loraworks.hub.references import check_revision
from loraworks.hub.stable_diffusion import V1
from loraworks.spec import DataSpec, Spec
from loraworks.spec.config_file import read_config, with_overrides
from loraworks.spec.paths import HUB_ID, exists

_SHOWN_RECORDS, _SHOWN_IMAGES, _SHOWN_CHARS = 3, 10, 600
_SPEC_KEY = re.compile(rb"""\b(base_model|dataset_(path|name|id)|datasets)["']?:""")
_SPEC_HEAD_BYTES = 2**16


def inspect_data(path: str, model: str | None, overrides: list[str], jsonl: bool, as_json: bool) -> None:
    if jsonl and as_json:
        raise InputError("--jsonl prints the data and --json the report. Choose one.")
    settings = with_overrides(_settings_for(path), overrides)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    model = model or settings.get("base_model")
    spec = Spec.parse(settings | {"base_model": model or V1})
    check_revision(spec)
    if is_diffusion(spec.base_reference) if model else _is_image_dataset(spec):
        _pictures(spec, jsonl, as_json)
    elif model:
        _with_model(spec, jsonl, as_json)
    else:
        _without_model(spec, jsonl, as_json)


def _settings_for(path: str) -> dict[str, Any]:
    """Return the settings in a job's YAML file, or those that name `path` as the dataset."""
    location = Path(path)
    if _is_spec_file(location):
        return read_config(location)
    on_hub = (
        HUB_ID.fullmatch(path) and "/" in path and not (location.suffix or exists(Path(location.parts[0])))
    )
    return {"dataset_name" if on_hub else "dataset_path": path}


def _is_spec_file(path: Path) -> bool:
    """The file is searched and not parsed, so that a spec with a syntax error is not taken for plain text."""
    if path.suffix.lower() in (".yaml", ".yml"):
        with suppress(OSError), path.open("rb") as file:
            return bool(_SPEC_KEY.search(file.read(_SPEC_HEAD_BYTES)))
    return False


def _is_image_dataset(spec: Spec) -> bool:
    """Guess, with no model to go by, whether the dataset is images with at most a table of captions."""
    with suppress(DataError):
        return next(image_readers(spec, {})).collection.is_image_dataset() and not _has_conversations(spec)
    return False


def _has_conversations(spec: Spec) -> bool:
    """Say whether a table such as `metadata.jsonl` has questions about the pictures, and not captions."""
    with suppress(InputError):
        return any(record.pictures() for record in islice(_training_readers(spec)[0], _SHOWN_RECORDS))
    return False


def _pictures(spec: Spec, jsonl: bool, as_json: bool) -> None:
    from loraworks.data.images.report import describe_images
    from loraworks.tasks.diffusion.settings import image_data_report, read_images

    layout, data = read_images(spec, {}, to_train=False)
    report = image_data_report(layout, data)
    _show_notes(report["notes"], report["datasets"])
    if as_json:
        print(outputs.to_json(report, indent=2))
    elif jsonl:
        for picture in describe_images(data):
            _print_line(picture)
    else:
        counts = (
            "{train_pictures:,} to train on, {held_out_pictures:,} held out, {class_pictures:,} of the class"
        )
        buckets = ["{width} x {height}: {count:,}".format(**bucket) for bucket in report["buckets"]]
        facts = {"Pictures": counts.format(**report), "Epoch": f"{report['examples_per_epoch']:,} examples"}
        display.show_facts(facts | {"Buckets": "\n".join(buckets)})
        for each in report["pictures"][:_SHOWN_IMAGES]:
            about = "\n{name}: {width} x {height}, {cropped:.0%} cropped, {repeats} in an epoch"
            display.out.print(display.plain(about.format(**each), "dim"))
            display.out.print(display.plain(each["caption"][:_SHOWN_CHARS]))


def _training_readers(spec: DataSpec) -> list[RecordReader]:
    return record_readers(spec, {})[: len(spec.training_datasets())]


def _read_through(reader: RecordReader) -> list[Record]:
    """Check every row, and return the first records."""
    first: list[Record] = []
    for record in reader:
        if len(first) < _SHOWN_RECORDS:
            first.append(record)
    reader.finish()
    return first


def _without_model(spec: DataSpec, jsonl: bool, as_json: bool) -> None:
    readers = _training_readers(spec)
    first = [record for reader in readers for record in _read_through(reader)]
    stats = [(reader.source.name, vars(reader.stats)) for reader in readers]
    if has_stray_labels(spec, stats):
        _without_model(spec.model_copy(update={"objective": "sft"}), jsonl, as_json)
        return
    if has_feedback(spec, stats):
        refuse_equal_labels(stats)
    reports = [dataset_report(*each) for each in stats]
    _show_notes([note for report in reports for note in report["notes"]], reports)
    if jsonl:
        # Read again, now that it is known to be sound, so that a refused file prints nothing.
        for record in chain.from_iterable(_training_readers(spec)):
            _print_line(with_data_urls(record).to_json())
    elif as_json:
        print(outputs.to_json({"datasets": reports}, indent=2))
    else:
        for report in reports:
            display.show_facts(_dataset_facts(report))
        for record in first:
            _show_record(record)
        display.say("\nAdd --model to see lengths and which tokens are trained.")


def _with_model(spec: Spec, jsonl: bool, as_json: bool) -> None:
    from loraworks.data.prepare import prepare
    from loraworks.data.report import data_report
    from loraworks.data.tokens.examples import sequences_of
    from loraworks.hub.vocabulary import load_vocabulary

    data = prepare(spec, load_vocabulary(spec.base_reference), {})
    report = data_report(data)
    _show_notes(report["notes"], report["datasets"])
    if as_json:
        print(outputs.to_json(report, indent=2))
    elif not jsonl:
        _show_report(report)
    else:
        held_out = set(data.held_out.tolist())
        for reader, part, start in zip(_training_readers(data.spec), data.parts, data.starts, strict=False):
            records, record = iter(reader), Record(row=-1)
            dataset = {"dataset": part.name} if spec.datasets else {}
            for number, row in enumerate(part.tokens.index["row"].tolist(), int(start)):
                while record.row != row:
                    record = next(records)
                place = dataset | {"row": row, "held_out": number in held_out}
                for sequence in sequences_of([data.example(number)]):
                    # Inside the library, each picture token has a negative id of its own.
                    ids = [
                        data.vocabulary.config.image_token_id if n < 0 else n for n in sequence.ids.tolist()
                    ]
                    tokens = {"input_ids": ids, "labels": sequence.labels.tolist()}
                    _print_line(with_data_urls(record).to_json() | place | tokens)


def _print_line(value: dict[str, Any]) -> None:
    # Other programs may split lines at these, though JSON allows them in a string.
    print(json.dumps(value, ensure_ascii=False).translate({c: f"\\u{c:04x}" for c in (0x85, 0x2028, 0x2029)}))


def _show_notes(notes: list[str], datasets: list[dict[str, Any]]) -> None:
    for note in [*notes, *(f"Skipped {fault}" for dataset in datasets for fault in dataset["invalid"])]:
        display.say(f"Note: {note}", "yellow")


def _dataset_facts(dataset: Mapping[str, Any]) -> dict[str, object]:
    dropped = "".join(f", {count:,} dropped ({reason})" for reason, count in dataset["dropped"].items())
    return {
        "Dataset": dataset["name"],
        "Shape": "\n".join(dataset["shapes"]),
        "Rows": f"{dataset['rows']:,} read, {dataset['kept']:,} kept{dropped}",
    }


def _show_record(record: Record) -> None:
    display.out.print(display.plain(f"\n{record.place}", "dim"))
    sides = {"": record.messages, "chosen ": record.chosen, "rejected ": record.rejected}
    turns = [
        (side + m["role"], " ".join(Record([with_picture_names(m)]).texts()).strip())
        for side, ms in sides.items()
        for m in ms or ()
    ]
    names = ("text", "text_pair") if record.text else ("input_ids",)
    for name, text in turns or zip(names, record.texts(), strict=False):
        shown = text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]} [...]"
        display.out.print(Text.assemble((f"{name}: ", "bold"), display.plain(shown)))
    if record.label is not None:
        display.out.print(Text.assemble(("label: ", "bold"), json.dumps(record.label)))


def _show_report(report: Mapping[str, Any]) -> None:
    for dataset in report["datasets"]:
        display.show_facts(_dataset_facts(dataset))
    lengths, trained, total = report["lengths"], report["trained_tokens"], report["total_tokens"]
    tallest = max(bar["count"] for bar in lengths["histogram"])
    bars = [
        f"{b['from']:>6} to {b['to']:<6} {'█' * -(-30 * b['count'] // tallest)} {b['count']:,}"
        for b in lengths["histogram"]
    ]
    pictures = "{distinct:,} in {sequences:,} sequences; {tokens:,} tokens, at most {most_tokens:,} each"
    display.show_facts(
        {
            "Sequences": (
                f"{report['train_sequences']:,} to train on, {report['held_out_sequences']:,} held out"
            ),
            "Tokens": f"{trained:,} trained of {total:,} ({trained / total:.0%})",
            "Pictures": pictures.format(**report["pictures"]) if "pictures" in report else None,
            "Truncated": (
                f"{report['truncated']:,} ({report['truncated_share']:.1%}), "
                f"at {report['max_seq_length']:,} tokens"
            ),
            "Duplicates": (
                f"{report['duplicates']:,}; {report['held_out_overlap']:,} held out and also trained on"
            ),
            "Lengths": "\n".join(
                [f"{lengths['min']} to {lengths['max']} tokens, median {lengths['median']}", *bars]
            ),
        }
    )
    for sample in report["samples"]:
        display.out.print(
            display.plain(f"\n{sample['dataset']} row {sample['row'] + 1}; trained tokens are in ⟦ ⟧", "dim")
        )
        for picture in sample.get("pictures", ()):
            about = "{name}: {width} x {height}, {tokens:,} tokens"
            display.out.print(display.plain(about.format(**picture), "dim"))
        parts = [
            display.plain(f"⟦{s['text']}⟧", "bold green") if s["trained"] else display.plain(s["text"])
            for s in sample["segments"]
        ]
        display.out.print(Text.assemble(*parts))
        for head, label in sample.get("labels", {}).items():
            display.out.print(display.plain(f"{head}: ⟦{label}⟧", "bold green"))

"""Small model-written files in the forms that users bring, through the `data` command."""

from pathlib import Path

import pytest

from tests.data.samples import trained_texts
from tests.support import tiny

CASES = Path(__file__).parents[1] / "cases"
READ = sorted(p for p in CASES.iterdir() if (CASES / f"{p.stem}.expected.jsonl").exists())


def test_every_expected_file_has_its_case():
    assert len(READ) == len(list(CASES.glob("*.expected.jsonl"))) == 11


@pytest.mark.parametrize("path", READ, ids=lambda path: path.name)
def test_it_is_read_with_no_setting(command, path):
    assert command("data", path, "--jsonl").lines() == tiny.read_jsonl(CASES / f"{path.stem}.expected.jsonl")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("weight.jsonl", [["At nine.<|im_end|>"]]),
        ("echoed-answer.jsonl", [["yes<|im_end|>", "\n\nyes<|im_end|>"]]),  # one token is both newlines
        (
            "tool-calls.jsonl",
            [
                [
                    '<tool_call>\n{"name": "stock", "arguments": {"part": 88}}\n</tool_call><|im_end|>',
                    "Yes, four.<|im_end|>",
                ],
                ['<tool_call>\n{"name": "book", "arguments": {"day": "Friday"}}\n</tool_call><|im_end|>'],
            ],
        ),
    ],
)
def test_the_right_tokens_are_trained(command, llama, name, expected):
    done = command("data", CASES / name, "--model", llama, "--jsonl")
    assert [trained_texts(line) for line in done.lines()] == expected
    assert ("no place for tools" in done.err) == (name == "tool-calls.jsonl")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bad-line.jsonl", ["line 3", "not valid JSON", "skip_invalid_rows"]),
        ("unknown-role.jsonl", ["line 2", '"mechanic"', "roles.mechanic=assistant"]),
        ("no-answer.jsonl", ["no row has an assistant turn to learn from"]),
        ("image-part.jsonl", ["line 1", "wheel.png", "missing"]),
        (
            "unclear-columns.csv",
            [*(CASES / "unclear-columns.csv").read_text().splitlines()[0].split(","), "columns."],
        ),
        ("lfs-pointer.jsonl", ["Git LFS pointer, not the data"]),
        ("saved-page.json", ["web page, not the data"]),
    ],
)
def test_it_is_refused_with_the_reason(command, name, words):
    done = command("data", CASES / name, "--jsonl")
    assert (done.status, done.out) == (2, "")
    assert [word for word in [name, *words] if word not in done.err] == []


def test_the_advice_works(command):
    skipped = command("data", CASES / "bad-line.jsonl", "--jsonl", "--set", "skip_invalid_rows=true")
    assert len(skipped.lines()) == 3
    assert "1 row(s) dropped: invalid" in skipped.err
    mapped = command("data", CASES / "unknown-role.jsonl", "--jsonl", "--set", "roles.mechanic=assistant")
    assert mapped.lines()[1] == tiny.chat("Hello", "Hello.")


def test_the_report_marks_trained_tokens_and_shows_users_text_as_text(command, llama, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("[bold]\x1b[2J", "[/red] :tea:")])
    assert "[bold]\ufffd[2J" in command("data", path).out
    assert "⟦[/red] :tea:<|im_end|>⟧" in command("data", path, "--model", llama).out

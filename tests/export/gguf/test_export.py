"""What an export writes and refuses. These tests need neither llama.cpp nor Ollama."""

import json
import resource
import shutil

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import loraworks
from loraworks.errors import ModelError, StorageError, TrainingError
from loraworks.export.gguf import export, file
from loraworks.export.gguf.architecture import Architecture
from loraworks.export.gguf.export import export_gguf
from loraworks.export.gguf.pre_tokenizers import recognize
from loraworks.ipc.progress import Stopped
from tests.export.gguf import cases
from tests.support import families
from tests.support.exports import weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One of its matrices has rows of 48 values, which is no whole number of quantisation blocks."""
    folder = tmp_path_factory.mktemp("gguf")
    return cases.train(cases.CASES["qwen2"], folder, {"intermediate_size": 48}, max_steps=2, warmup_steps=0)


@pytest.fixture(scope="module")
def merged(run):
    loraworks.merge(run, run.parent / "merged", dtype="fp32")
    return run.parent / "merged"


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(export, "merge", lambda *_, **__: pytest.fail("it began to merge"))


def edited(run, folder, name, change):
    shutil.copytree(run / "adapter", folder)
    (folder / name).write_text(change((folder / name).read_text()))
    return folder


@pytest.mark.parametrize(
    ("quantization", "error"), [("f32", 0), ("f16", 1e-3), ("bf16", 5e-3), ("q8_0", 0.01), ("q4_0", 0.12)]
)
def test_each_type_holds_the_merged_weights(command, monkeypatch, run, merged, tmp_path, quantization, error):
    monkeypatch.setattr("loraworks.export.gguf.tensors._BLOCK_VALUES", 1000)
    done = command(
        "export",
        run,
        "--format",
        "gguf",
        "--quantization",
        quantization,
        "--output",
        tmp_path / "out",
        "--json",
    )
    assert done.status == 0, done.err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "Modelfile",
        "README.md",
        "model.gguf",
    ]
    stored = {each.name: each for each in gguf.GGUFReader(tmp_path / "out/model.gguf").tensors}
    up, expected = stored["blk.1.ffn_up.weight"], weights(merged)["model.layers.1.mlp.up_proj.weight"].numpy()
    assert up.tensor_type.name == quantization.upper()
    found = np.linalg.norm(gguf.dequantize(up.data, up.tensor_type) - expected) / np.linalg.norm(expected)
    assert found <= json.loads(done.out)["check"]["max_relative_error"] * 1.001 <= error
    assert stored["blk.1.ffn_down.weight"].tensor_type.name == (
        "F16" if "q" in quantization else quantization.upper()
    )
    assert "output.weight" not in stored  # it is tied


def test_a_merged_model_gives_the_same_file(run, merged, tmp_path):
    for source in (run, merged):
        export_gguf(source, tmp_path / source.name)
    assert (tmp_path / "run/model.gguf").read_bytes() == (tmp_path / "merged/model.gguf").read_bytes()


def test_a_file_with_wrong_bytes_is_not_published(merged, tmp_path, monkeypatch):
    quantized = file._quantized
    monkeypatch.setattr(file, "_quantized", lambda *arguments: np.zeros_like(quantized(*arguments)))
    with pytest.raises(TrainingError, match="differs from the merged model's by 100"):
        export_gguf(merged, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named_and_leaves_nothing(merged, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(StorageError, match="disk is full"):
            export_gguf(merged, tmp_path / "out", "f32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())


def test_a_cancelled_export_leaves_nothing(run, tmp_path):
    with pytest.raises(Stopped):
        export_gguf(
            run, tmp_path / "out", on_progress=lambda now: "cancel" if now.phase == "checking" else None
        )
    assert not list(tmp_path.iterdir())


def test_a_family_with_no_exporter_is_refused_by_name(command, settings, tmp_path, no_work):
    base = families.save_checkpoint(tmp_path / "base", "phi3")
    loraworks.train(settings | {"base_model": base, "max_steps": 1, "fast_path": False}, tmp_path / "run")
    done = command("export", tmp_path / "run", "--output", tmp_path / "out")
    assert done.status == 2 and not (tmp_path / "out").exists()
    assert (
        "phi3 models have no GGUF exporter" in done.err
        and "Gemma 3, Llama, Mistral, Qwen2 and Qwen3" in done.err
    )


def test_a_used_folder_and_a_missing_program_are_refused(command, run, tmp_path, monkeypatch, no_work):
    done = command("export", run, "--output", run)
    assert done.status == 2 and "is not empty" in done.err
    monkeypatch.setenv("PATH", str(tmp_path))
    done = command("export", run, "--quantization", "q4_k_m", "--output", tmp_path / "out")
    assert done.status == 2 and "needs llama.cpp's llama-quantize" in done.err


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8.0}}, "beta_fast"),
        ("qwen2", {"rope_parameters": cases.CASES["llama3"].config["rope_parameters"]}, 'rope_type "llama3"'),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
    ],
)
def test_a_config_that_llama_cpp_would_not_follow_is_refused(family, changes, named):
    with pytest.raises(ModelError, match=named):
        Architecture.of(families.config(family, **changes))


def test_a_sliding_window_bounds_the_context():
    found = Architecture.of(families.config("mistral", sliding_window=8))
    assert found.context == 8 and "no sliding window" in found.notes()[0]


@pytest.mark.parametrize(
    ("model", "normalizer", "steps"),
    [
        (models.BPE(), None, cases.split_by(r"\p{L}+|.")),
        (models.BPE(), None, [pre_tokenizers.ByteLevel(add_prefix_space=True)]),
        (
            models.BPE(),
            None,
            [pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel(add_prefix_space=False)],
        ),
        (models.BPE(), normalizers.Lowercase(), [pre_tokenizers.ByteLevel(add_prefix_space=False)]),
        (models.BPE(ignore_merges=True), None, [pre_tokenizers.ByteLevel(add_prefix_space=False)]),
        (models.BPE(), None, [pre_tokenizers.Metaspace(split=False)]),
        (models.Unigram(), None, [pre_tokenizers.Metaspace()]),
    ],
)
def test_a_tokenizer_that_matches_none_of_llama_cpps_is_refused(model, normalizer, steps):
    backend = Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizers.Sequence(steps)
    with pytest.raises(ModelError, match="would not give its tokenizer's ids"):
        recognize(json.loads(backend.to_str()))


def test_a_token_that_eats_the_templates_whitespace_is_refused(run, tmp_path, no_work):
    def strip(text):
        return text.replace('"rstrip": false', '"rstrip": true')

    with pytest.raises(ModelError, match="split the chat template's text into other tokens"):
        export_gguf(edited(run, tmp_path / "adapter", "tokenizer.json", strip), tmp_path / "out")


def test_the_notes_say_where_ollamas_prompt_differs(run, tmp_path):
    numbered = (
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ loop.index }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    result = export_gguf(
        edited(run, tmp_path / "adapter", "chat_template.jinja", lambda _: numbered), tmp_path / "out"
    )
    (note,) = (note for note in result.notes if "not that of training" in note)
    assert "several turns" in note and "one question" not in note and "where training has `'4\\n4." in note
    assert note in (tmp_path / "out/README.md").read_text()


def test_the_file_of_a_run_on_pictures_is_said_to_be_text_only(run, tmp_path):
    def with_pictures(text):
        return text.replace('"reads_pictures": false', '"reads_pictures": true')

    seen = edited(run, tmp_path / "adapter", "loraworks.json", with_pictures)
    assert "this file is text-only" in export_gguf(seen, tmp_path / "out").notes[0]
    assert "this file is text-only" in (tmp_path / "out/README.md").read_text()

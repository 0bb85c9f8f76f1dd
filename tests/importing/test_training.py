"""An imported config trains with the steps, the learning rate and the tokens that its trainer would use."""

import pytest
import yaml
from transformers import AutoTokenizer

import loraworks
from loraworks.data.prepare import prepare
from loraworks.hub.vocabulary import load_vocabulary
from tests.importing.configs import ALPACA, AXOLOTL, CHAT, DPO, LLAMAFACTORY, PAIRS, save
from tests.support import tiny
from tests.support.training import train_with

pytestmark = pytest.mark.slow

QUICK = {"device": "cpu", "micro_batch_tokens": 512, "use_gradient_checkpointing": False}


@pytest.fixture
def imported(command, llama, tmp_path):
    def run(config):
        done = command("import", save(tmp_path, config, llama))
        assert "output_dir" in done.err
        assert "Not supported" not in done.err
        return yaml.safe_load(done.out)

    return run


def prepared(settings):
    spec = loraworks.Spec.parse(settings)
    data = prepare(spec, load_vocabulary(spec.base_model), {})
    return data, data.order(spec)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (AXOLOTL + CHAT, "lora"),
        (AXOLOTL.replace("adapter: lora", "adapter: qlora\nload_in_4bit: true") + ALPACA, "qlora"),
        (AXOLOTL + DPO, "dpo"),
        (LLAMAFACTORY + "stage: sft\ndataset: alpaca", "lora"),
        (LLAMAFACTORY + "dataset: chat\nquantization_bit: 4\nquantization_method: bnb", "qlora"),
        (LLAMAFACTORY + "stage: dpo\npref_beta: 0.2\npref_loss: sigmoid\ndataset: pairs", "dpo"),
    ],
    ids=lambda value: value.strip()[:5],
)
def test_an_imported_config_trains(imported, tmp_path, config, kind):
    spec = train_with(imported(config) | QUICK, tmp_path / "run", lambda progress: None)["spec"]
    steps = [line for line in tiny.read_jsonl(tmp_path / "run/metrics.jsonl") if "learning_rate" in line]
    assert [step["learning_rate"] for step in steps] == [3e-4, 3e-4]  # 12 examples, 2 x 3 in a step
    assert (spec["batch_size"], spec["gradient_accumulation_steps"], spec["rank"]) == (2, 3, 4)
    assert (spec["quantization"] == "4bit", spec["dpo_beta"] == 0.2) == (kind == "qlora", kind == "dpo")
    assert (steps[0]["loss"] == pytest.approx(0.6931, abs=1e-3)) == (kind == "dpo")


@pytest.mark.parametrize(
    "config",
    [
        LLAMAFACTORY + "stage: kto\ndataset: votes",
        AXOLOTL + "rl: kto\ndatasets: [{path: data/votes.jsonl, type: {field_label: liked}}]",
    ],
    ids=["llamafactory", "axolotl"],
)
def test_an_imported_config_for_kto_finds_its_labels(imported, config):
    data, _ = prepared(imported(config))
    assert (data.objective, data.label_counts) == ("kto", {"true": 6, "false": 6})


@pytest.mark.parametrize(
    ("config", "prompt", "trains_prompt"),
    [
        (AXOLOTL + ALPACA + "train_on_inputs: false", "### Instruction:\n{}\n\n### Response:\n", False),
        (AXOLOTL + ALPACA + "train_on_inputs: true", "### Instruction:\n{}\n\n### Response:\n", True),
        (LLAMAFACTORY + "dataset: chat", "{}<|im_end|>\n<|im_start|>assistant\n", False),
        (
            LLAMAFACTORY + "dataset: alpaca\ntrain_on_prompt: true",
            "{}<|im_end|>\n<|im_start|>assistant\n",
            True,
        ),
    ],
    ids=["alpaca", "train_on_inputs", "sharegpt", "train_on_prompt"],
)
def test_the_same_tokens_are_trained(imported, llama, config, prompt, trains_prompt):
    data, _ = prepared(imported(config))
    decode = AutoTokenizer.from_pretrained(llama).decode
    for number, (question, answer) in enumerate(PAIRS):
        example = data.example(number)
        assert prompt.format(question) + answer + "<|im_end|>" in decode(example.ids)
        expected = decode(example.ids[1:]) if trains_prompt else answer + "<|im_end|>"
        assert decode(example.labels[1:][example.labels[1:] >= 0]) == expected


@pytest.mark.parametrize(
    "config",
    [AXOLOTL + CHAT + "sample_packing: true", LLAMAFACTORY + "dataset: chat\npacking: true"],
    ids=len,
)
def test_a_packed_step_has_as_many_examples_as_fill_its_rows(imported, tmp_path, config):
    settings = imported(config)
    (chat := tmp_path / "data/chat.jsonl").write_text(chat.read_text() * 20)
    data, order = prepared(settings)
    assert order.per_step == round(2 * 3 * 256 / data.lengths.mean()) > 12


def test_a_chat_template_that_is_only_a_name_is_refused_as_such(settings):
    with pytest.raises(loraworks.SpecError, match='"chatml", which is only the name of a template'):
        prepared(settings | {"chat_template": "chatml"})

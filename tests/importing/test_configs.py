import json

import pytest
import yaml

from loraworks import Spec, SpecError
from loraworks.importing.configs import import_config
from loraworks.importing.schemas import ForeignConfig
from loraworks.spec import foreign_names
from tests.importing.configs import DATASET_INFO

AXOLOTL = "base_model: a/b\nadapter: lora\ndatasets: [{path: a.jsonl}]\n"
FACTORY = "model_name_or_path: a/b\ndataset: alpaca\n"
PAIRS = "model_name_or_path: a/b\ndataset: pairs\nstage: dpo\n"
SEEN = "model_name_or_path: a/b\ndataset: seen\n"
AXOLOTL_SEEN = AXOLOTL + "processor_type: AutoProcessor\n"
TRL = "model_name_or_path: a/b\ndataset_name: c/d\n"


def imported(config, **options):
    return import_config(ForeignConfig(config=config, dataset_info=json.dumps(DATASET_INFO), **options))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AXOLOTL, {"batch_size": 1, "num_epochs": 1, "max_seq_length": 512, "overlong": "drop"}),
        (AXOLOTL + "micro_batch_size: 2\nbatch_size: 8", {"batch_size": 2, "gradient_accumulation_steps": 4}),
        (AXOLOTL + "rl: dpo\ntrl: {beta: 0.3}\nsample_packing: true", {"dpo_beta": 0.3, "batch_size": 1}),
        (FACTORY, {"rank": 8, "alpha": 16, "batch_size": 8, "learning_rate": 5e-5, "eval_fraction": 0}),
        (FACTORY + "lora_rank: 32\nmask_history: true", {"alpha": 64, "train_on": "last_assistant"}),
        (FACTORY + "warmup_steps: 9\nlr_scheduler_type: constant", {"warmup_steps": 0}),
        (FACTORY + "stage: pt\ncutoff_len: 100", {"batch_tokens": 800, "block_size": 100}),
        (FACTORY + "stage: pt\npacking: false", {"batch_tokens": None, "batch_size": 8}),
        (SEEN, {"max_image_pixels": 768 * 768, "train_vision": False}),
        (
            SEEN + "image_max_pixels: 4096\nfreeze_vision_tower: false",
            {"max_image_pixels": 4096, "train_vision": True},
        ),
        (SEEN + "freeze_multi_modal_projector: false", {"train_vision": "projector"}),
        (SEEN + "template: gemma3\nimage_max_pixels: 4096", {"max_image_pixels": None}),
        (
            FACTORY + "image_max_pixels: 4096\nfreeze_vision_tower: false",
            {"max_image_pixels": None, "train_vision": False},
        ),
        (AXOLOTL_SEEN + "image_size: 512", {"max_image_pixels": 512 * 512, "max_seq_length": 8192}),
        (
            AXOLOTL_SEEN + "image_size: [64, 32]\nsequence_len: 99",
            {"max_image_pixels": 2048, "max_seq_length": 99},
        ),
        (
            AXOLOTL_SEEN
            + r"lora_target_modules: 'model.language_model.layers.[\d]+.(mlp|self_attn).(up|q)_proj'",
            {"target_modules": ["up_proj", "q_proj"]},
        ),
        (TRL + "max_length: null", {"max_seq_length": "auto"}),
        (TRL, {"method": "full", "dataset_name": "c/d", "learning_rate": 2e-5, "max_seq_length": 1024}),
        (TRL + "use_peft: true\nbeta: 0.1", {"rank": 16, "dropout": 0.05, "learning_rate": 1e-6}),
        (TRL + "r: 4\ncompletion_only_loss: false", {"rank": 4, "alpha": 8, "train_on": "all"}),
        (
            AXOLOTL + "rl: kto\nrl_beta: 0.5\nkto_undesirable_weight: 2",
            {"kto_beta": 0.5, "undesirable_weight": 2},
        ),
        (
            AXOLOTL + "rl: orpo\norpo_alpha: 0.2",
            {"objective": "orpo", "orpo_beta": 0.2, "orpo_prompt_loss": True},
        ),
        (
            AXOLOTL + "rl: simpo\nsimpo_gamma: 1",
            {"simpo_beta": 0.1, "simpo_gamma": 1, "next_token_weight": 1},
        ),
        (
            AXOLOTL + "rl: dpo\nsimpo_gamma: 1\ncpo_alpha: 1",
            {"simpo_gamma": 0.5, "next_token_weight": "auto"},
        ),
        (PAIRS + "pref_loss: orpo\npref_ftx: 0.5", {"orpo_prompt_loss": False, "next_token_weight": 1.5}),
        (PAIRS + "pref_loss: simpo\npref_beta: 2.5", {"simpo_beta": 2.5, "next_token_weight": "auto"}),
        (
            TRL + "desirable_weight: 2\nbeta: 0.3",
            {"objective": "kto", "kto_beta": 0.3, "learning_rate": 1e-6},
        ),
        (TRL + "loss_type: simpo\ncpo_alpha: 0", {"objective": "simpo", "next_token_weight": 0}),
        (
            TRL + "teacher_model_name_or_path: e/f\nlmbda: 0\nbeta: 0",
            {"teacher_model": "e/f", "dpo_beta": 0.1},
        ),
    ],
)
def test_a_setting_or_its_default_keeps_its_meaning(config, expected):
    spec = Spec.parse(yaml.safe_load(imported(config).yaml))
    assert {name: getattr(spec, name) for name in expected} == expected


@pytest.mark.parametrize("config", [AXOLOTL, FACTORY, TRL])
def test_every_known_name_with_any_value_gets_a_note_or_is_refused(config):
    base, trainer, accepted = yaml.safe_load(config), imported(config).trainer, 0
    for name in [*foreign_names.RENAMED, *foreign_names.CONVERTED, "made_up"]:
        for value in (False, 2, "text"):
            try:
                result = imported(json.dumps(base | {name: value}), trainer=trainer)
            except SpecError:
                continue
            accepted += 1
            assert {note.setting.partition(".")[0] for note in result.notes} >= {*base, name}
    assert accepted > 100


def test_a_config_for_trl_that_could_be_orpos_says_so_and_can_be_told():
    assert "--objective" in imported(TRL + "beta: 0.2").yaml
    assert (
        imported(TRL + "beta: 0.2", objective="orpo").spec.items()
        >= {"objective": "orpo", "orpo_beta": 0.2}.items()
    )
    with pytest.raises(SpecError, match="names its own objective"):
        imported(AXOLOTL, objective="orpo")


def test_what_cannot_be_done_is_listed_in_the_file_too_and_no_secret_is():
    result = imported(AXOLOTL + 'neftune_noise_alpha: 5\nhub_token: SECRET\nkey: SECRET\n"x\\nrank: 1": 1')
    assert "# unsupported: neftune_noise_alpha: " in result.yaml
    assert "SECRET" not in result.model_dump_json()
    assert yaml.safe_load(result.yaml) == result.spec


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (AXOLOTL + "rl: ipo", "rl is ipo, but only"),
        (AXOLOTL + "kd_trainer: true", "set teacher_model"),
        (SEEN + "freeze_language_model: true", "freeze_language_model cannot be imported"),
        (FACTORY + "stage: dpo\npref_loss: hinge", "pref_loss is hinge"),
        (TRL + "cpo_alpha: 1\nloss_type: sigmoid", "cpo_alpha is set without loss_type: simpo"),
        (TRL + "teacher_model_name_or_path: e/f", "lmbda is 0.5"),
        (AXOLOTL + "micro_batch_size: many", "micro_batch_size should be a valid integer"),
        ("dataset: alpca", 'does not describe. Did you mean "alpaca"'),
        ("a: &a [1]\nb: [" + "*a, " * 17 + "]", "limit of 16 YAML aliases"),
    ],
)
def test_a_config_that_cannot_be_imported_is_refused_with_the_cause(config, words):
    with pytest.raises(SpecError, match=words):
        imported(config)


@pytest.mark.parametrize(
    ("name", "ours"), [("lora_r", "rank"), ("load_in_4bit", "quantization"), ("cutoff_len", "max_seq_length")]
)
def test_an_unknown_setting_takes_its_hint_from_the_same_table(name, ours):
    with pytest.raises(SpecError, match=f'Did you mean "{ours}"'):
        Spec.parse({"base_model": "a/b", "dataset_path": "c", name: 1})


def axolotl_notes(kind, *datasets):
    result = imported(json.dumps({"base_model": "a/b", "datasets": datasets}), trainer="axolotl")
    return [note.setting for note in result.notes if note.kind == kind]


def test_only_a_message_key_that_is_not_read_must_be_renamed():
    chat = {"path": "a.jsonl", "type": "chat_template", "message_field_role": "speaker"}
    assert axolotl_notes("unsupported", chat | {"message_field_content": "text"}) == []
    assert axolotl_notes("unsupported", chat | {"message_field_content": "said"}) == [
        "datasets.0.message_field_content"
    ]


def test_a_dataset_that_gets_another_datasets_system_prompt_is_named():
    brief, kind = ({"path": "a.jsonl", "type": {"system_prompt": text}} for text in ("Be brief.", "Be kind."))
    assert axolotl_notes("different", brief, brief) == []
    assert axolotl_notes("different", brief, kind) == ["datasets.0.type"]
    assert axolotl_notes("different", brief, {"path": "b.jsonl", "type": "chat_template"}) == [
        "datasets.1.type"
    ]

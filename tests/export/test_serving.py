"""The serving command in a model card, for adapters that PEFT itself has written."""

import pytest
from peft import LoraConfig, get_peft_model

import loraworks
from loraworks import Spec
from loraworks.export.serving import serving_with_vllm
from loraworks.export.vllm_rules import unsupported_content
from loraworks.hub.families import family_of
from loraworks.models.vision import trained_towers
from tests.support import families, tiny, vision
from tests.support.exports import card_commands


def serving(folder, kind="qwen2", settings=None, **lora):
    base = tiny.model(kind)
    get_peft_model(base, LoraConfig(**{"target_modules": ["q_proj"]} | lora)).save_pretrained(folder)
    spec = Spec.parse({"base_model": "some/model", "dataset_path": "any"} | (settings or {}))
    return serving_with_vllm(spec, base.config, folder)


@pytest.mark.parametrize(("rank", "limit"), [(4, 8), (16, 16), (24, 32), (300, 320)])
def test_the_rank_limit_is_one_that_vllm_accepts(tmp_path, rank, limit):
    assert serving(tmp_path, r=rank, use_rslora=True).commands == [
        f"vllm serve some/model --enable-lora --max-lora-rank {limit} --lora-modules tuned=adapter"
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trainable_token_indices": [4]}, "rows of the embedding"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "whole modules"),
        ({"bias": "lora_only"}, "biases"),
        ({"target_modules": ["lm_head"]}, "output head"),
        ({"target_modules": ["embed_tokens"]}, "embedding"),
        ({"rank_pattern": {"q_proj": 2}}, "differs between modules"),
        ({"alpha_pattern": {"q_proj": 2}}, "differs between modules"),
        ({"r": 513}, "above 512"),
        ({"kind": "mixtral", "target_parameters": ["experts.down_proj"]}, "fused experts"),
        ({"kind": "gpt_neox", "target_modules": ["dense"]}, "no adapters for gpt_neox"),
        ({"settings": {"quantization": "4bit"}}, "in 4bit"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_what_vllm_cannot_load_is_merged_first(tmp_path, options, words):
    found = serving(tmp_path, **options)
    (reason,) = found.reasons_to_merge
    assert words in reason
    assert found.commands == ["loraworks merge adapter --output merged", "vllm serve merged"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"target_modules": ["modality_projection.proj"]}),
        ("qwen3_vl", {"target_modules": ["qkv"]}),
        ("mistral3", {"target_modules": ["linear_1"]}),
        (
            "gemma3",
            {"target_modules": [], "target_parameters": ["multi_modal_projector.mm_input_projection_weight"]},
        ),
    ],
)
def test_an_adapter_on_the_tower_or_the_projector_is_merged_first(tmp_path, family, options):
    base = families.published_class(family)._from_config(families.config(family))
    get_peft_model(base, LoraConfig(**options)).save_pretrained(tmp_path)
    (reason,) = unsupported_content(tmp_path)
    assert "train_vision" in reason


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_table_names_the_towers_that_train_vision_adapts(family):
    base = families.published_class(family)._from_config(families.config(family))
    assert {f"model.{name}" for name in family_of(base.config).vision.towers} == {*trained_towers(base, True)}


def test_a_base_whose_code_is_trusted_is_served_with_that_code(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAWORKS_REMOTE_CODE_MODELS", "some/model")
    assert "--trust-remote-code" in serving(tmp_path).commands[0]
    assert serving(tmp_path, use_dora=True).commands[1] == "vllm serve merged --trust-remote-code"


def test_the_cards_command_names_files_that_exist_and_keeps_the_bases_name_one_word(settings, tmp_path):
    base = tiny.save_model(tmp_path / "my base; $(date)")
    loraworks.train(settings | {"base_model": base, "max_steps": 1, "fast_path": False}, tmp_path / "run")
    (command,) = card_commands(tmp_path / "run")
    assert "in the folder that holds `adapter/`" in (tmp_path / "run/adapter/README.md").read_text()
    assert command[:3] == ["vllm", "serve", base]
    assert (tmp_path / "run" / command[command.index("--chat-template") + 1]).is_file()


def test_the_cards_merge_command_works(settings, tmp_path, command, monkeypatch):
    loraworks.train(settings | {"use_dora": True, "max_steps": 1, "fast_path": False}, tmp_path)
    merge, serve = card_commands(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert not command(*merge[1:]).status
    assert (tmp_path / serve[2] / "config.json").is_file()

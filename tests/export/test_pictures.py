"""The model card of a run on pictures."""

from transformers import AutoModelForImageTextToText

import loraworks
from tests.support import tiny, vision
from tests.support.exports import card_commands


def test_the_cards_code_loads_the_published_class_and_the_processor_of_training(tmp_path, monkeypatch):
    base = vision.save_checkpoint(tmp_path / "base", "idefics3")
    job = {"base_model": base, "dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", vision.conversations())}
    job |= {"device": "cpu", "max_steps": 1, "fast_path": False, "max_image_pixels": 256}
    loraworks.train(job, tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    card = (tmp_path / "run/adapter/README.md").read_text()
    exec(card.split("```python\n")[1].split("```")[0], names := {})
    assert type(names["model"].get_base_model()) is type(AutoModelForImageTextToText.from_pretrained(base))
    assert names["processor"].image_processor.size["longest_edge"] == 16
    assert "pipeline_tag: image-text-to-text" in card
    assert [command[:2] for command in card_commands(".")] == [["loraworks", "merge"], ["vllm", "serve"]]

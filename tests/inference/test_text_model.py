"""Generating with a loaded model."""

import pytest
import torch

from loraworks.data.tokens.tokenizing import Prompt
from loraworks.hub.vocabulary import Vocabulary
from loraworks.inference.text_model import TextModel
from loraworks.ipc.progress import ProgressReporter, Stopped
from loraworks.spec import Spec
from tests.generation.references import passes_of, prompt
from tests.support import families, tiny


def test_a_job_can_be_stopped_in_the_middle_of_a_long_answer():
    base, spec = families.model("llama"), Spec.parse({"base_model": "m", "dataset_path": "d"})
    vocabulary = Vocabulary(tiny.tokenizer(), base.config, tiny.VOCABULARY, 4096, frozenset())
    model = TextModel(spec, base, vocabulary, [], torch.float32, [], [])
    with passes_of(base) as passes:
        model.on_batch = ProgressReporter(lambda _: "cancel" if len(passes) >= 3 else None).update
        with pytest.raises(Stopped):
            model.generate([Prompt(prompt(4))], 100)
    assert len(passes) == 3

from functools import partial

import pytest

from loraworks import Spec
from loraworks.distributed.group import SINGLE_PROCESS
from loraworks.ipc.progress import ProgressReporter
from loraworks.run.prepare import prepare
from loraworks.spec.objectives import OBJECTIVES, Rows
from loraworks.tasks.registry import task_builder
from tests.support import tiny

ROWS = {
    Rows.ANSWERS: tiny.conversations(2),
    Rows.PAIRS: [{"prompt": "tea", "chosen": "yes", "rejected": "no"}],
    Rows.LABELLED: [{"prompt": "tea", "completion": word, "label": word == "yes"} for word in ("yes", "no")],
    Rows.PROMPTS: [{"prompt": "tea"}],
}


def resolve(settings):
    run = prepare(Spec.parse(settings), partial(task_builder, uploads={}), SINGLE_PROCESS, ProgressReporter())
    return run.spec.model_dump(mode="json")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_has_defaults_and_its_resolved_spec_is_the_same_job(llama, tmp_path, objective):
    traits = OBJECTIVES[objective]
    needed = {"teacher_model": llama, "grader": {"type": "string_check", "reference": "yes"}}
    job = {"base_model": llama, "dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", ROWS[traits.rows])}
    job |= {"objective": objective} | ({traits.required: needed[traits.required]} if traits.required else {})
    resolved = resolve(job)
    assert resolved["learning_rate"] > 0
    assert resolve(resolved) == resolved

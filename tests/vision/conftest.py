from functools import cache

import pytest

from tests.support import tiny, vision


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return cache(lambda family: vision.save_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def job(checkpoint_of, tmp_path):
    def job(family="idefics3", rows=None, **changes):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows or vision.conversations())
        on_cpu = {"device": "cpu", "mixed_precision": "no", "rank": 4}
        return {"base_model": checkpoint_of(family), "dataset_path": data} | on_cpu | changes

    return job

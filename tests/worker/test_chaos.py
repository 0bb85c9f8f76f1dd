import pytest

from benchmarks import chaos


@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_one_fault_of_each_kind_changes_no_result(postgres, redis, s3, llama, dataset, tmp_path):
    job = chaos.tiny_job(llama, dataset, 300)
    redis.ask("FLUSHALL")
    chaos.run(chaos.new_pool(tmp_path, postgres, redis, s3, job), job, count=11, seed=1)

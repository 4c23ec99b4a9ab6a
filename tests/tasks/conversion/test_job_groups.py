from hypothesis import given
from hypothesis import strategies as st

from shardmill.discover.shard import Shard
from shardmill.storage.file import File
from shardmill.tasks.conversion.job_groups import GROUP_BYTES, MAX_GROUP_JOB_COUNT, group_jobs
from shardmill.tasks.conversion.jobs import ConversionJob


def create_jobs(sizes):
    files = [File(f"/{index}", f"/{index}", size) for index, size in enumerate(sizes)]
    return [ConversionJob(Shard(file, "jsonl")) for file in files]


@given(st.lists(st.none() | st.integers(0, 2 * GROUP_BYTES), min_size=1, max_size=60), st.integers(1, 8))
def test_groups_partition_the_jobs_have_bounded_size_and_occupy_every_worker(sizes, parallelism):
    jobs = create_jobs(sizes)
    groups = group_jobs(jobs, parallelism)
    assert sorted(str(job) for group in groups for job in group) == sorted(map(str, jobs))
    assert all(len(group) == 1 or sum(job.size for job in group) <= GROUP_BYTES for group in groups)
    assert len(group_jobs(create_jobs([1] * len(sizes)), parallelism)) >= min(len(sizes), parallelism)


def test_ten_thousand_small_shards_form_few_groups():
    groups = group_jobs(create_jobs([1000] * 10_000), 2)
    assert len(groups) < 100
    assert max(map(len, groups)) == MAX_GROUP_JOB_COUNT

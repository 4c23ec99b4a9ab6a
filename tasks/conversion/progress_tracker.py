"""Aggregate the progress of conversion tasks for the run's observer."""

from collections import Counter
from collections.abc import Sequence

from shardmill.tasks.conversion.checkpoints import ConversionResult
from shardmill.tasks.conversion.job_groups import JobGroup
from shardmill.tasks.conversion.jobs import ConversionJob
from shardmill.tasks.progress import Observer, Progress


class ProgressTracker:
    """Sums the counts of finished and running groups, and reports each change.

    Args:
        observer: Receives the progress, beginning with zero.
        jobs: All jobs of the conversion.
    """

    def __init__(self, observer: Observer, jobs: Sequence[ConversionJob]) -> None:
        self._observer = observer
        self._remaining_job_counts = Counter(job.shard.url for job in jobs)
        self._total_bytes = sum(job.size or 0 for job in jobs)
        self._finished_bytes = 0
        self._finished_row_count = 0
        self._finished_shard_count = 0
        self._running_counts: dict[ConversionJob, tuple[int, int]] = {}
        """The bytes and rows read by each running group, under its first job."""
        self._report_progress()

    def update_group(self, group: JobGroup, counts: tuple[int, int]) -> None:
        """Record the progress of a running group.

        Args:
            group: The group.
            counts: The bytes and rows that it has read so far.
        """
        self._running_counts[group[0]] = counts
        self._report_progress()

    def finish_group(self, group: JobGroup, results: Sequence[ConversionResult]) -> None:
        """Record that a group has finished.

        Args:
            group: The group.
            results: The results of its jobs.
        """
        self._running_counts.pop(group[0], None)
        self._finished_row_count += sum(result.checkpoint.record.read_count for result in results)
        for job in group:
            self._finished_bytes += job.size or 0
            self._remaining_job_counts[job.shard.url] -= 1
            if self._remaining_job_counts[job.shard.url] == 0:
                self._finished_shard_count += 1
        self._report_progress()

    def _report_progress(self) -> None:
        running_bytes = sum(nbytes for nbytes, _ in self._running_counts.values())
        running_row_count = sum(row_count for _, row_count in self._running_counts.values())
        progress = Progress(
            completed_bytes=min(self._finished_bytes + running_bytes, self._total_bytes),
            total_bytes=self._total_bytes,
            row_count=self._finished_row_count + running_row_count,
            completed_shards=self._finished_shard_count,
            total_shards=len(self._remaining_job_counts),
        )
        self._observer.report_progress(progress)

"""The listed media samples. Tasks create them and combine them into sets, and the driver decodes none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from shardmill.discover import task_mapper
from shardmill.discover.media_files.file_sets import MediaSample, create_file_set
from shardmill.discover.media_files.samples import SampleSpecs
from shardmill.discover.packed_list import PackedList
from shardmill.discover.readiness import ReadinessFilter
from shardmill.discover.shard import Shard
from shardmill.discover.task_mapper import TaskMapper
from shardmill.offsets import group_by_size
from shardmill.storage.file import StorageOptions
from shardmill.tasks.planning.sample_index import concatenate_summaries, summarize_samples

type _Selection = list[tuple[PackedList[MediaSample], np.ndarray]]
"""Batches of samples, each with the indices of the selected ones."""


@dataclass(frozen=True)
class _SampleBatch:
    samples: PackedList[MediaSample]
    summaries: np.ndarray
    deferred: dict[str, str]


class ListedSamples:
    """The samples that are ready, in path order.

    Args:
        specs: The result of `create_sample_specs`.
        readiness: Selects the samples to defer.
        mapper: Runs the work for each sample.

    Attributes:
        summaries: The result of `summarize_samples` for all samples.
        deferred: The URLs of the files of the other samples, each with the reason.
    """

    def __init__(self, specs: Sequence[SampleSpecs], readiness: ReadinessFilter, mapper: TaskMapper) -> None:
        self._mapper = mapper
        sample_counts = [len(batch_specs.stems) for batch_specs in specs]
        batches = mapper.map_items(partial(_create_batches, readiness), specs, sample_counts)
        self._batches = [batch.samples for batch in batches]
        self._batch_starts = np.cumsum([0, *map(len, self._batches)])
        self.summaries = concatenate_summaries(batch.summaries for batch in batches)
        self.deferred = {url: reason for batch in batches for url, reason in batch.deferred.items()}

    def decode_samples(self, indices: np.ndarray) -> list[MediaSample]:
        """Return some samples.

        Args:
            indices: Their indices, in ascending order.
        """
        return list(_iter_selected(self._select(indices)))

    def create_sets(
        self, indices: np.ndarray, set_lengths: Sequence[int], options: StorageOptions | None
    ) -> list[tuple[Shard, list[str]]]:
        """Combine samples into file sets.

        Args:
            indices: The indices of the samples, in ascending order.
            set_lengths: The number of consecutive samples in each set.
            options: The options for reading their files.

        Returns:
            Each set, whose URL is that of its first sample, and the URLs of its samples.
        """
        items = []
        sample_counts = []
        start = 0
        # Small sets share an item, so that their batch is decoded once.
        for group in group_by_size(set_lengths, task_mapper.FILES_PER_TASK):
            lengths = set_lengths[group.start : group.stop]
            sample_counts.append(sum(lengths))
            items.append((self._select(indices[start : start + sample_counts[-1]]), lengths))
            start += sample_counts[-1]
        return self._mapper.map_items(partial(_create_sets, options), items, sample_counts)

    def _select(self, indices: np.ndarray) -> _Selection:
        batch_indices = np.searchsorted(self._batch_starts, indices, side="right") - 1
        unique_indices, starts = np.unique(batch_indices, return_index=True)
        local_indices = np.split(indices - self._batch_starts[batch_indices], starts)[1:]
        return list(zip((self._batches[index] for index in unique_indices), local_indices, strict=True))


def _create_batches(readiness: ReadinessFilter, specs: Sequence[SampleSpecs]) -> Iterator[_SampleBatch]:
    samples = [sample for batch_specs in specs for sample in batch_specs.create_samples()]
    tables = (table for batch_specs in specs for table in batch_specs.metadata_tables)
    reason_by_url = readiness.find_unready_samples(samples, tables)
    ready_samples = []
    deferred: dict[str, str] = {}
    for sample, _ in samples:
        if reason_by_url and sample.url in reason_by_url:
            deferred |= dict.fromkeys(sample.list_urls(), reason_by_url[sample.url])
        else:
            ready_samples.append(sample)
    yield _SampleBatch(PackedList(ready_samples), summarize_samples(ready_samples), deferred)


def _iter_selected(selection: _Selection) -> Iterator[MediaSample]:
    for batch, indices in selection:
        yield from map(list(batch).__getitem__, indices.tolist())


def _create_sets(
    options: StorageOptions | None, items: Sequence[tuple[_Selection, Sequence[int]]]
) -> Iterator[tuple[Shard, list[str]]]:
    for selection, set_lengths in items:
        selected_samples = _iter_selected(selection)
        for set_length in set_lengths:
            samples = list(islice(selected_samples, set_length))
            yield create_file_set(samples[0].url, samples, options), [sample.url for sample in samples]

"""Summarize each media sample as four integers, from which the driver finds the unchanged file sets.

This only selects the samples that `compare.make_plan` must see. If in doubt, a sample is selected.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from shardmill.discover.media_files.file_sets import MediaSample
from shardmill.discover.task_mapper import TaskMapper
from shardmill.table.records import SampleRecord, ShardRecord, parse_samples

_SUMMARY_DTYPE = np.dtype([("stem", "u8"), ("url", "u8"), ("version", "u8"), ("size", "i8")])
"""The hashes of a sample's stem, URL and version, and its size."""
_UNKNOWN_VERSION = 0
_BYTES_PER_SAMPLE_RECORD = 200


class UrlSet:
    """A set of URLs that takes 8 bytes for each. A false positive has a probability of its length / 2**64.

    Args:
        summaries: The summaries of the samples whose URLs it contains.
    """

    def __init__(self, *summaries: np.ndarray) -> None:
        self._hashes = np.concatenate([np.empty(0, "u8"), *(array["url"] for array in summaries)])
        self._hashes.sort()

    def __len__(self) -> int:
        return len(self._hashes)

    def __contains__(self, url: object) -> bool:
        url_hash = np.uint64(xxh3_64_intdigest(str(url).encode(errors="replace")))
        index = self._hashes.searchsorted(url_hash)
        return bool(index < len(self._hashes) and self._hashes[index] == url_hash)


@dataclass(frozen=True)
class SampleSelection:
    """The result of `RecordedSamples.select_samples`. Listed samples in neither mask are unchanged.

    Attributes:
        unchanged_set_urls: The recorded sets of which every sample is listed, and unchanged.
        unchanged_summaries: The summaries of their records.
        is_new: Whether each listed sample is unrelated to every record.
        needs_comparison: Whether it may correspond to a record of one of the other sets.
    """

    unchanged_set_urls: set[str]
    unchanged_summaries: np.ndarray
    is_new: np.ndarray
    needs_comparison: np.ndarray


class RecordedSamples:
    """The summaries of the samples that a version records.

    Args:
        records: The version's records by URL.
        mapper: Parses the records of the file sets.

    Attributes:
        set_urls: The URLs of the records that are file sets, in row order.
        urls: The URLs of their samples.
    """

    def __init__(self, records: Mapping[str, ShardRecord], mapper: TaskMapper) -> None:
        self.set_urls = [url for url, record in records.items() if record.samples]
        set_records = [records[url] for url in self.set_urls]
        estimated_counts = [len(record.samples) // _BYTES_PER_SAMPLE_RECORD for record in set_records]
        summaries = mapper.map_items(_summarize_sets, set_records, estimated_counts)
        self._sample_counts = np.array(list(map(len, summaries)), np.int64)
        self._summaries = concatenate_summaries(summaries)
        self.urls = UrlSet(self._summaries)

    def select_samples(self, listed: np.ndarray, *, force: bool) -> SampleSelection:
        """Separate the samples that need no comparison.

        Args:
            listed: The summaries of the listed samples.
            force: Whether every recorded sample counts as changed.

        Returns:
            The selection.
        """
        recorded = self._summaries
        is_matched = np.zeros(len(recorded), bool)
        listed_indices = np.zeros(len(recorded), np.int64)
        if len(recorded) and len(listed) and not force:
            listed_indices = _find_indices(listed["stem"], recorded["stem"])
            is_matched = listed["stem"][listed_indices] == recorded["stem"]
            # Of several records with one stem, only the last is compared with the listed sample.
            is_matched &= np.bincount(listed_indices[is_matched], minlength=len(listed))[listed_indices] == 1
            is_matched &= listed["version"][listed_indices] == recorded["version"]
            is_matched &= recorded["version"] != _UNKNOWN_VERSION

        set_indices = np.repeat(np.arange(len(self.set_urls)), self._sample_counts)
        is_set_unchanged = np.bincount(set_indices[~is_matched], minlength=len(self.set_urls)) == 0
        is_record_unchanged = is_set_unchanged[set_indices]
        is_unchanged = np.zeros(len(listed), bool)
        is_unchanged[listed_indices[is_record_unchanged]] = True

        other_records = recorded[~is_record_unchanged]
        is_related = np.isin(listed["stem"], other_records["stem"])
        is_related |= np.isin(listed["url"], other_records["url"])
        is_related |= np.isin(listed["size"], recorded["size"][~is_matched])  # It may have been renamed.
        return SampleSelection(
            unchanged_set_urls=set(compress(self.set_urls, is_set_unchanged)),
            unchanged_summaries=recorded[is_record_unchanged],
            is_new=~is_unchanged & ~is_related,
            needs_comparison=~is_unchanged & is_related,
        )


def summarize_samples(samples: Iterable[MediaSample | SampleRecord]) -> np.ndarray:
    """Summarize listed or recorded samples.

    Args:
        samples: The samples.

    Returns:
        A structured array with one element for each.
    """
    encode = msgspec.msgpack.Encoder().encode
    summaries = []
    for sample in samples:
        size = sample.size
        version_hash = _UNKNOWN_VERSION
        if sample.change_token:
            table_url = sample.metadata if isinstance(sample, SampleRecord) else sample.metadata_url
            version = (sample.stem, sorted(sample.suffixes), size, sample.change_token, table_url)
            version_hash = xxh3_64_intdigest(encode(version))
        stem_hash = xxh3_64_intdigest(sample.stem.encode())
        summaries.append((stem_hash, xxh3_64_intdigest(sample.url.encode()), version_hash, size))
    return np.array(summaries, _SUMMARY_DTYPE)


def concatenate_summaries(summaries: Iterable[np.ndarray]) -> np.ndarray:
    """Return one array with all elements of some results of `summarize_samples`.

    Args:
        summaries: Any number of arrays.
    """
    return np.concatenate([np.empty(0, _SUMMARY_DTYPE), *summaries])


def _summarize_sets(records: Sequence[ShardRecord]) -> Iterator[np.ndarray]:
    for record in records:
        yield summarize_samples(parse_samples(record))


def _find_indices(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the index of each target in `values`, or an arbitrary index if it is absent."""
    order = np.argsort(values)
    indices: np.ndarray = order[np.searchsorted(values[order], targets).clip(max=len(values) - 1)]
    return indices

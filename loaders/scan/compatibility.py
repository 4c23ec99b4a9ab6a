"""Check that the rows of several datasets mean the same, so that they can share a batch."""

from collections.abc import Sequence
from itertools import combinations

from shardmill.errors import UsageError
from shardmill.format.root import find_class_conflict
from shardmill.format.vocabulary import Vocabulary
from shardmill.loaders.scan.dataset_scan import DatasetScan


def validate_compatible(scans: Sequence[DatasetScan]) -> None:
    """Check that datasets can be mixed.

    Args:
        scans: This job's datasets, in the order of the mixture.

    Raises:
        UsageError: If the scans differ in their packing, columns, classes or vocabulary.
    """
    first = scans[0]
    for scan in scans:
        if scan.policy != first.policy:
            raise UsageError(
                f"pack is {first.policy.user_option} in one dataset and {scan.policy.user_option} in another."
            )
        if set(scan.column_names) != set(first.column_names):
            raise UsageError(
                f"{first.source.url} has the columns {first.column_names}, but {scan.source.url} has "
                f"{scan.column_names}. Choose the same in each with columns=."
            )
    if "cls" in first.column_names:
        _validate_classes(scans)
    _validate_vocabularies(scans)


def _validate_classes(scans: Sequence[DatasetScan]) -> None:
    for source, other_source in combinations((scan.source for scan in scans), 2):
        conflict = find_class_conflict(source.classes, other_source.classes)
        if conflict:
            class_index, name, other_name = conflict
            raise UsageError(
                f"cls {class_index} is {name!r} in {source.url}, but {other_name!r} in {other_source.url}. "
                "Read label instead, or ingest one again with --classes-from."
            )


def _validate_vocabularies(scans: Sequence[DatasetScan]) -> None:
    vocabularies = [
        (scan.source.url, vocabulary)
        for scan in scans
        for vocabulary in Vocabulary.list_from_settings(scan.source.settings)
        if vocabulary.column in scan.column_names
    ]
    for (url, vocabulary), (other_url, other) in combinations(vocabularies, 2):
        if vocabulary.column == other.column and not vocabulary.matches(other):
            raise UsageError(
                f'{url} was tokenised with "{vocabulary.tokenizer}", but {other_url} with '
                f'"{other.tokenizer}", so one id would mean two tokens. Ingest both with one tokenizer.'
            )

"""Commit a validated run. After a lost race, only the metadata and the manifests are built again."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from shardmill.errors import StorageError
from shardmill.format.chunk import CHUNK_BYTES, get_chunk_path, get_outline_path
from shardmill.format.root import Root
from shardmill.table.commit import commit_update, create_next_root
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import Catalog
from shardmill.table.segments import ChangeSet, list_chunks
from shardmill.tasks.commit.conflicts import rebase_outcome, validate_deduplication
from shardmill.tasks.commit.metadata import VersionMetadata, build_metadata
from shardmill.tasks.commit.outcome import ConversionOutcome
from shardmill.tasks.conversion.checkpoints import ConversionResult

MIN_SUPERSEDED_BYTES = CHUNK_BYTES // 4
"""Less than this is left to gc, because advancing the cutoff makes concurrent runs convert again."""


@dataclass(frozen=True)
class SupersededFiles:
    """Converted chunks that de-duplication has replaced, which can be deleted after the commit.

    Attributes:
        base_root: The newest root before they were written. A later version may reference them, through a
            checkpoint, so they are deleted only if the commit directly follows this root.
        paths: The chunks and their outlines.
        cutoff: A cutoff that prevents other runs from referencing them.
    """

    base_root: Root | None
    paths: Sequence[str] = ()
    cutoff: float = 0.0


def find_superseded_files(
    base_root: Root | None,
    new_results: Sequence[ConversionResult],
    converted_changes: ChangeSet,
    final_changes: ChangeSet,
) -> SupersededFiles:
    """Find the chunks that a run wrote and does not publish.

    Args:
        base_root: The root that the run was planned on.
        new_results: The results that the run computed after reading `base_root`.
        converted_changes: The changes before de-duplication.
        final_changes: The changes after it.

    Returns:
        The files, or none if they are smaller than `MIN_SUPERSEDED_BYTES` in total.
    """
    replaced_ids = _collect_chunk_ids(converted_changes) - _collect_chunk_ids(final_changes)
    sizes = {
        chunk.id: chunk.size for result in new_results for chunk in result.chunks if chunk.id in replaced_ids
    }
    if sum(sizes.values()) < MIN_SUPERSEDED_BYTES:
        return SupersededFiles(base_root)
    start_time = max(
        result.checkpoint.conditions.start_time for result in new_results if result.checkpoint.conditions
    )
    paths = [*map(get_chunk_path, sizes), *map(get_outline_path, sizes)]
    return SupersededFiles(base_root, paths, math.nextafter(start_time, math.inf))


def publish_version(
    catalog: Catalog,
    operation: str,
    outcome: ConversionOutcome,
    changes: ChangeSet,
    metadata: VersionMetadata,
    superseded: SupersededFiles,
) -> tuple[Root, VersionMetadata]:
    """Commit `changes` on top of the newest version.

    Args:
        catalog: Reads the dataset's records.
        operation: The operation's name in the dataset's history.
        outcome: The converted plan.
        changes: The changes after de-duplication against `metadata.base`.
        metadata: The metadata of the next version, if no other writer commits first.
        superseded: The files to delete after the commit.

    Returns:
        The committed root, and its metadata.

    Raises:
        CommitConflictError: If a concurrent writer has invalidated `outcome` or `changes`.
    """
    metadata_by_commit: dict[str, VersionMetadata] = {}

    def build_root(newest_root: Root | None) -> Root:
        rebased = _rebase_metadata(catalog, outcome, changes, metadata, newest_root)
        cutoff = superseded.cutoff if newest_root == superseded.base_root else 0.0
        root = create_next_root(
            newest_root,
            operation,
            rebased.summary,
            columns=rebased.columns.to_stored(),
            segments=PendingVersion(catalog, newest_root, changes).write_segments(),
            cutoff=max(rebased.base.cutoff, cutoff),
            **rebased.root_fields,
        )
        metadata_by_commit[root.commit] = rebased
        return root

    committed_root = commit_update(catalog.store, build_root)
    assert committed_root is not None
    committed_metadata = metadata_by_commit[committed_root.commit]
    if committed_metadata.base.root == superseded.base_root:
        with suppress(StorageError):  # The version is already committed, and gc deletes the leftover files.
            catalog.store.delete(superseded.paths)
    return committed_root, committed_metadata


def _rebase_metadata(
    catalog: Catalog,
    outcome: ConversionOutcome,
    changes: ChangeSet,
    metadata: VersionMetadata,
    newest_root: Root | None,
) -> VersionMetadata:
    if newest_root == metadata.base.root:
        return metadata
    new_base = rebase_outcome(catalog, metadata.base, outcome, newest_root)
    validate_deduplication(catalog, metadata.base, outcome, changes, new_base)
    return build_metadata(catalog, new_base, outcome, changes, metadata.keeps_columns)


def _collect_chunk_ids(changes: ChangeSet) -> set[str]:
    return {chunk.id for chunk in list_chunks(changes.new_shards.values())}

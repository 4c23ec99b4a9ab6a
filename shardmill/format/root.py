"""A root is the small JSON file that defines a version.

Roots are numbered from 1, and are never modified or deleted.
Creating root N+1 if it is absent is the only atomic step of every change to a dataset.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
import pyarrow as pa

from shardmill.errors import CorruptionError, DatasetError, NotFoundError
from shardmill.format.block import compute_checksum
from shardmill.format.columns import Columns, StoredColumns
from shardmill.format.format_1 import get_implied_root_fields, is_format_1_root
from shardmill.format.types import has_extension_numbers
from shardmill.storage.store import Store

DATASET_FORMAT = 2

_EXTENSION_NUMBERS = "extension_numbers"

FEATURES = frozenset({_EXTENSION_NUMBERS})
"""The extensions of the format that this release supports."""

Features = dict[str, Literal["read", "write"]]

ID_PATTERN = "[0-9a-f]{32}"
Id = Annotated[str, msgspec.Meta(pattern=rf"\A{ID_PATTERN}\Z")]
"""Ids become file names in the dataset and in the cache, so any other string is rejected."""
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]

_ManifestType = Annotated[str, msgspec.Meta(pattern=r"\A(sources|chunks|counts|statistics)\Z")]
_OptionalManifestType = Annotated[str, msgspec.Meta(pattern=r"\A[a-z]+\Z")]

_CHECKSUM_AND_BODY = re.compile(rb'\{"checksum":"([0-9a-f]{16})",(.*)', re.DOTALL)

HINT_FILE = "versions/hint"
"""The number of a recent version, written after each commit to save requests. It may be stale or missing."""


class Segment(msgspec.Struct, frozen=True, omit_defaults=True):
    """Consecutive sources that share one set of manifests.

    Attributes:
        id: The random id in the manifests' paths.
        source_count: The number of sources.
        chunk_count: The number of chunks.
        block_count: The number of blocks.
        row_count: The number of rows.
        size: The stored bytes of the chunks.
        checksums: The checksum of each required manifest except the pages of `blocks`, in hex.
        optional_checksums: Those of the manifests that only repeat other manifests, for speed.
    """

    id: Id
    source_count: Count = msgspec.field(name="sources")
    chunk_count: Count = msgspec.field(name="chunks")
    block_count: Count = msgspec.field(name="blocks")
    row_count: Count = msgspec.field(name="rows")
    size: Count
    checksums: Annotated[dict[_ManifestType, str], msgspec.Meta(min_length=4)]
    optional_checksums: dict[_OptionalManifestType, str] = {}


class Deletion(msgspec.Struct, frozen=True):
    """Values of one column that no later version may contain.

    Attributes:
        column: The column's name.
        hashes: The id of the values' hash file. A root is never deleted, so it must not contain the values.
    """

    column: str
    hashes: Id


class LineageEntry(msgspec.Struct, frozen=True):
    """An upstream dataset: one that is a source of this dataset.

    Attributes:
        url: Its redacted URL.
        dataset: Its dataset id.
        version: The version that was last read.
        lineage: The upstream datasets of that version.
    """

    url: str
    dataset: Id
    version: int
    lineage: list[LineageEntry] = []


class Root(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a root file.

    Attributes:
        format: The format number.
        features: The extensions in use, each with the access that requires support for it.
        dataset: A random id, which is the same in every version and every copy.
        version: The version number.
        commit: A random id, by which a writer recognizes the root that it wrote.
        created: The time of the commit, in ISO 8601.
        operation: The operation that created the version, such as "ingest".
        summary: The operation's results, for `shardmill history`.
        columns: The union of the chunks' columns.
        flat_tensors: Whether the columns originate in format 1, which stored a tensor as one flat list.
        segments: The segments, in row order.
        settings: The conversion settings that produced the chunks.
        classes: The names of class directories, indexed by label. The list is append-only.
        lineage: The datasets among the sources.
        deletions: The deletions that apply to this and every later version.
        last_deletion: Versions before this one may contain rows that were deleted, here or upstream.
        tags: Version numbers by tag.
        expired: The first and last number of each range of versions that garbage collection has expired.
        cutoff: Unpublished files from before this time, on the store's clock, may have been deleted.
    """

    format: int = DATASET_FORMAT
    features: Features = {}
    dataset: Id
    version: int
    commit: Id
    created: str
    operation: str
    summary: dict[str, Any] = {}
    columns: StoredColumns
    flat_tensors: bool = False
    segments: list[Segment]
    settings: dict[str, Any] = {}
    classes: list[str] = []
    lineage: list[LineageEntry] = []
    deletions: list[Deletion] = []
    last_deletion: int = 0
    tags: dict[str, int] = {}
    expired: list[tuple[int, int]] = []
    cutoff: float = 0.0

    @property
    def row_count(self) -> int:
        """The number of rows in the version."""
        return sum(segment.row_count for segment in self.segments)

    def has_expired(self, version: int) -> bool:
        """Look up a version in `expired`, which is current only in the newest root.

        Args:
            version: A version number.

        Returns:
            Whether garbage collection has expired it.
        """
        return any(first <= version <= last for first, last in self.expired)

    def encode(self) -> bytes:
        """Serialize the root.

        Returns:
            Indented JSON. Its first key is a checksum of the rest, excluding whitespace.
        """
        body = msgspec.json.encode(self).removeprefix(b"{")
        return (
            msgspec.json.format(b'{"checksum":"%016x",%b' % (compute_checksum(body), body), indent=1) + b"\n"
        )

    def validate_features(self, url: str, access: Literal["read", "write"]) -> None:
        """Check that this release supports the root's features.

        Args:
            url: The dataset's URL, for the error message.
            access: What the caller is about to do with the dataset.

        Raises:
            DatasetError: If `access` requires an unsupported feature.
        """
        for name, restricted_access in self.features.items():
            if name not in FEATURES and restricted_access in (access, "read"):
                raise DatasetError(
                    f'{url} uses "{name}", so this release cannot {access} it. Upgrade shardmill.'
                )


def find_features(chunk_schemas: Iterable[pa.Schema]) -> Features:
    """Find the features that a reader of some chunks requires, even if the root has wider types.

    Args:
        chunk_schemas: The chunks' schemas.

    Returns:
        The entries for `Root.features`.
    """
    data_types = (data_type for schema in chunk_schemas for data_type in schema.types)
    return {_EXTENSION_NUMBERS: "read"} if any(map(has_extension_numbers, data_types)) else {}


def find_class_conflict(classes: Sequence[str], other_classes: Sequence[str]) -> tuple[int, str, str] | None:
    """Find the first label that two datasets assign to different classes.

    Args:
        classes: One dataset's `Root.classes`.
        other_classes: The other's.

    Returns:
        The label and both class names, or None if one list is a prefix of the other.
    """
    for label, (class_name, other_class_name) in enumerate(zip(classes, other_classes, strict=False)):
        if class_name != other_class_name:
            return label, class_name, other_class_name
    return None


def get_root_path(version: int) -> str:
    """Locate a root.

    Args:
        version: The version number.

    Returns:
        The root's path, relative to the dataset.
    """
    return f"versions/{version:010d}.json"


def read_root(store: Store, version: int) -> Root | None:
    """Read and verify a root.

    Args:
        store: The dataset's store.
        version: The version number.

    Returns:
        The root, or None if it does not exist.

    Raises:
        CorruptionError: If the root is corrupt.
        DatasetError: If its format or features require a newer release.
    """
    path = get_root_path(version)
    try:
        data = store.read(path)
    except NotFoundError:
        return None
    try:
        root = _decode_root(data, store.get_url(path))
        root.validate_features(store.url, "read")  # First, since a feature may define new column types.
        if root.version != version:
            raise ValueError(f'its "version" is {root.version}')
        Columns.from_stored(root.columns).validate_element_specs()
    except (msgspec.DecodeError, pa.ArrowException, OSError, RecursionError, ValueError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise create_corrupt_root_error(store, version, cause) from None
    return root


def create_corrupt_root_error(store: Store, version: int, cause: str) -> CorruptionError:
    """Describe a corrupt root.

    Args:
        store: The dataset's store.
        version: The version number.
        cause: A clause that states what is invalid.

    Returns:
        An error that names the file, the cause and the fix.
    """
    return CorruptionError(
        f"{store.get_url(get_root_path(version))} is damaged: {cause.rstrip('.')}. "
        "Restore it from a copy, or ingest the sources into a new dataset."
    )


def _decode_root(data: bytes, url: str) -> Root:
    match = _CHECKSUM_AND_BODY.fullmatch(msgspec.json.format(data, indent=-1))
    has_valid_checksum = match is not None and int(match[1], 16) == compute_checksum(match[2])
    fields = msgspec.json.decode(data, type=dict[str, Any])
    format_number = fields.get("format")
    if isinstance(format_number, int) and format_number > DATASET_FORMAT:
        alternative = "" if has_valid_checksum else "is damaged, or "
        raise DatasetError(
            f"{url} {alternative}has format {format_number}, but this release reads up to {DATASET_FORMAT}. "
            "Upgrade shardmill."
        )
    if is_format_1_root(fields):
        implied_fields = get_implied_root_fields(fields)
        return msgspec.structs.replace(msgspec.json.decode(data, type=Root), **implied_fields)
    if not has_valid_checksum:
        raise ValueError("it does not match its checksum")
    return msgspec.json.decode(data, type=Root)

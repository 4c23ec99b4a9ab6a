"""Validate a root of format 1, which has no checksum, against its manifests and the previous root."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import CorruptionError, SchemaError
from shardmill.format.columns import Columns, ElementSpec
from shardmill.format.manifest import parse_columns, read_manifests
from shardmill.format.root import Root, create_corrupt_root_error, read_root
from shardmill.format.type_union import unify_types
from shardmill.format.types import JSON, FieldPath, is_list
from shardmill.storage.store import Store

_INHERITED_FIELDS = ("dataset", "columns", "segments", "settings", "tags", "expired", "cutoff")
_MUTABLE_FIELDS_BY_OPERATION = {
    "ingest": ("columns", "segments", "settings"),
    "repair": ("columns", "segments", "settings"),
    "gc": ("expired", "cutoff"),
    "tag": ("tags",),
    "untag": ("tags",),
}

_validated_roots: set[tuple[str, bytes]] = set()


def validate_format_1_root(store: Store, root: Root) -> None:
    """Check a root for corruption, once in each process. A root of a later format always passes.

    Args:
        store: The dataset's store.
        root: The root to check.

    Raises:
        CorruptionError: If `root` is inconsistent with its manifests or with the previous root.
    """
    if root.format != 1:
        return
    cache_key = (store.url, root.encode())
    if cache_key in _validated_roots:
        return
    previous_root = None
    if root.version > 1:
        with suppress(CorruptionError):  # A corrupt predecessor does not invalidate this root.
            previous_root = read_root(store, root.version - 1)
    causes = [
        *_compare_with_previous(root, previous_root),
        *_compare_with_manifests(store, root, previous_root),
    ]
    if causes:
        raise create_corrupt_root_error(store, root.version, causes[0])
    _validated_roots.add(cache_key)


def _compare_with_previous(root: Root, previous_root: Root | None) -> Iterator[str]:
    """Yield a message for each change that the root's operation cannot have made."""
    if root.operation not in _MUTABLE_FIELDS_BY_OPERATION:
        yield f'its operation "{root.operation}" is unknown'
    if root.version == 1 and (root.tags or root.expired or root.cutoff):
        yield "it is version 1, but has tags or expired versions"
    if previous_root is None:
        return
    mutable_fields = _MUTABLE_FIELDS_BY_OPERATION.get(root.operation, ())
    for name in _INHERITED_FIELDS:
        if name not in mutable_fields and getattr(root, name) != getattr(previous_root, name):
            yield f'its "{name}" differs from version {previous_root.version}, so either may be corrupt'
    if root.operation in ("tag", "untag"):
        tag = str(root.summary.get("tag"))
        expected_tags: dict[str, object] = dict(previous_root.tags)
        expected_tags.pop(tag, None)
        if root.operation == "tag":
            expected_tags[tag] = root.summary.get("version")
        if root.tags != expected_tags:
            yield 'its "tags" do not match its "summary"'


def _compare_with_manifests(store: Store, root: Root, previous_root: Root | None) -> Iterator[str]:
    """Yield a message for each count or column that the manifests contradict."""
    requests = [
        (segment, manifest_type) for segment in root.segments for manifest_type in ("sources", "chunks")
    ]
    try:
        tables = list(read_manifests(store, requests))
    except CorruptionError:  # A corrupt manifest is reported when it is needed.
        return
    encoded_columns = set()
    for segment, sources, chunks in zip(root.segments, tables[::2], tables[1::2], strict=True):
        totals = [pc.sum(chunks[name], min_count=0).as_py() for name in ("blocks", "rows", "size")]
        root_counts = [
            segment.source_count,
            segment.chunk_count,
            segment.block_count,
            segment.row_count,
            segment.size,
        ]
        if root_counts != [len(sources), len(chunks), *totals]:
            yield "its counts do not match its manifests"
        encoded_columns.update(chunks["columns"].cast(pa.string()).unique().to_pylist())
    if root.version > 1 and previous_root is None:
        return
    chunk_columns = list(map(parse_columns, encoded_columns))
    previous_columns = [Columns.from_stored(previous_root.columns)] if previous_root else []
    if not _is_union(Columns.from_stored(root.columns), chunk_columns, previous_columns):
        yield "its columns do not match its chunks"


def _is_union(root_columns: Columns, chunk_columns: list[Columns], previous_columns: list[Columns]) -> bool:
    """Return whether `root_columns` is a union of `chunk_columns`, and optionally of `previous_columns`.

    A union depends on the order of its operands, so the types are compared one field at a time.
    """
    if _has_required_field(root_columns) and not any(
        map(_has_required_field, chunk_columns + previous_columns)
    ):
        return False
    chunk_types: dict[FieldPath, list[pa.DataType]] = defaultdict(list)
    for columns in chunk_columns:
        if not _is_compatible_spec(root_columns.element_specs, columns.element_specs):
            return False
        for path, data_type in _iter_fields(columns.schema):
            chunk_types[path].append(data_type)
    root_types = dict(_iter_fields(root_columns.schema))
    for path in chunk_types:
        is_inside_json = any(root_types.get(path[:length]) == JSON for length in range(len(path)))
        if path not in root_types and not is_inside_json:
            return False
    previous_types = dict(field for columns in previous_columns for field in _iter_fields(columns.schema))
    for path, data_type in root_types.items():
        if data_type == JSON or _is_type_union(data_type, chunk_types[path]):
            continue
        if path not in previous_types or not _is_type_union(
            data_type, [*chunk_types[path], previous_types[path]]
        ):
            return False
    return True


def _has_required_field(columns: Columns) -> bool:
    return "not null" in str(columns.schema)


def _is_type_union(data_type: pa.DataType, operand_types: list[pa.DataType]) -> bool:
    if pa.types.is_map(data_type):
        return any(map(pa.types.is_map, operand_types))
    with suppress(SchemaError):
        return bool(operand_types) and bool(unify_types(operand_types, ()) == data_type)
    return False


def _is_compatible_spec(root_spec: ElementSpec, chunk_spec: ElementSpec) -> bool:
    if isinstance(root_spec, dict) and isinstance(chunk_spec, dict):
        return all(_is_compatible_spec(spec, chunk_spec.get(name)) for name, spec in root_spec.items())
    return root_spec is None or root_spec == chunk_spec


def _iter_fields(
    parent: pa.Schema | pa.DataType, path: FieldPath = ()
) -> Iterator[tuple[FieldPath, pa.DataType]]:
    """Yield the path and type of every field at any depth. A list or struct type omits its children."""
    fields = parent
    if isinstance(parent, pa.DataType) and is_list(parent):
        fields = [parent.value_field.with_name("")]
    for field in fields:
        field_path = (*path, field.name)
        if is_list(field.type):
            yield field_path, pa.list_(pa.null(), getattr(field.type, "list_size", -1))
            yield from _iter_fields(field.type, field_path)
        elif pa.types.is_struct(field.type):
            yield field_path, pa.struct([])
            yield from _iter_fields(field.type, field_path)
        else:
            yield field_path, field.type

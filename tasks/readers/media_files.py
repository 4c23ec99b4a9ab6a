"""Read a file set. Its rows are those of an equivalent tar shard, plus directory values and metadata."""

import pickle
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, reduce
from operator import getitem
from typing import Any, override

from shardmill.discover.formats import IMAGE_EXTENSIONS, MEDIA_EXTENSIONS
from shardmill.discover.media_files.file_sets import MediaSample, MetadataRow, decode_set_samples
from shardmill.discover.shard import Shard
from shardmill.format.content_sniffing import SNIFF_BYTES, diagnose_content
from shardmill.format.json_text import decode_strictly
from shardmill.media.files import detect_media_type, validate_not_truncated
from shardmill.media.images import measure_image
from shardmill.sizes import MiB
from shardmill.storage.download import read_small_file
from shardmill.storage.urls import is_local
from shardmill.table.records import SampleRecord, encode_samples
from shardmill.table.rejects import Reject
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.decode import InvalidValueError, decode_json
from shardmill.tasks.readers.rows import ReadOptions, Rows
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.tar.members import FILE, TAR_BLOCK_SIZE, Member
from shardmill.tasks.readers.tar.sample_rows import convert_samples
from shardmill.tasks.readers.tar.samples import KEY_COLUMN, Sample
from shardmill.threads import map_concurrently

_MAX_CONCURRENT_REQUESTS = 32
_TRAILERS_BY_SIGNATURE = {b"\xff\xd8": b"\xff\xd9", b"\x89P": b"IEND\xaeB`\x82"}
"""The last bytes of JPEG and PNG files. A file without them may be truncated, so it is decoded."""


class MediaFilesReader(FormatReader):
    """Reads one row for each sample of a file set. Each sample has a separate content hash."""

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        samples = (_build_sample(sample, contents) for sample, contents in _fetch_samples(shard_bytes))
        return convert_samples(samples, options)

    @override
    def hash_shard(self, shard_bytes: ShardBytes) -> None:
        deque(_fetch_samples(shard_bytes), maxlen=0)


def encode_sample_records(shard_bytes: ShardBytes) -> str:
    """Build the `samples` field of a shard's record.

    Args:
        shard_bytes: A shard that has been read completely.

    Returns:
        The encoded `SampleRecord` of each sample, or an empty string if the shard is not a file set.
    """
    if not shard_bytes.shard.samples:
        return ""
    samples = decode_set_samples(shard_bytes.shard)
    return encode_samples(list(map(SampleRecord.from_sample, samples, shard_bytes.hashes, strict=True)))


def add_urls_to_rejects(shard: Shard, rejects: Sequence[Reject]) -> Sequence[Reject]:
    """Prefix each reject's detail with the URL of its sample.

    Args:
        shard: The shard that the rows came from.
        rejects: Its rejected rows.

    Returns:
        The new rejects, or `rejects` itself if `shard` is not a file set.
    """
    if not rejects or not shard.samples:
        return rejects
    samples = decode_set_samples(shard)
    return [
        replace(reject, detail=f"{samples[reject.position - 1].url}: {reject.detail}") for reject in rejects
    ]


def _fetch_samples(shard_bytes: ShardBytes) -> Iterator[tuple[MediaSample, list[bytes]]]:
    """Hash and yield each sample, with the contents of its files followed by those of its references."""
    shard = shard_bytes.shard
    samples = decode_set_samples(shard)

    def fetch_contents(sample: MediaSample) -> list[bytes]:
        files = list(zip(sample.access_urls, sample.sizes, strict=True))
        files += [(reference.access_url, reference.size or 0) for reference in sample.references]
        if sample.size > limits.MAX_SAMPLE_BYTES:
            return [b""] * len(files)
        return [
            read_small_file(url, size, options=shard.file.options) if size else b"" for url, size in files
        ]

    thread_count = 1 if is_local(shard.url) else _MAX_CONCURRENT_REQUESTS
    for sample, contents in zip(
        samples, map_concurrently(fetch_contents, samples, thread_count), strict=True
    ):
        field_names = list(map(_get_field_name, sample.suffixes))
        json_values = sample.metadata_row.json_values if sample.metadata_row else ""
        hash_prefix = repr((field_names, sample.sizes, json_values)).encode()
        deque(shard_bytes.hash_span([hash_prefix, *contents]), maxlen=0)
        yield sample, contents


@cache
def _get_field_name(suffix: str) -> str:
    """Return `suffix` in lower case, without its leading dot, and with `jpeg` normalized to `jpg`."""
    field = suffix[1:].lower()
    return field.removesuffix("jpeg") + "jpg" if field.rpartition(".")[2] == "jpeg" else field


def _build_sample(media_sample: MediaSample, contents: list[bytes]) -> Sample:
    extra_values = decode_strictly(media_sample.partition)
    key = extra_values.pop(KEY_COLUMN)
    metadata_row = media_sample.metadata_row
    size = TAR_BLOCK_SIZE + media_sample.size + (len(metadata_row.json_values) if metadata_row else 0)
    sample = Sample(key.encode(), {}, [], size, extra_values=extra_values)
    if media_sample.size > limits.MAX_SAMPLE_BYTES:
        detail = f"it exceeds the limit of {limits.MAX_SAMPLE_BYTES // MiB:,} MiB. Split it."
        sample.error = InvalidValueError("too large", detail)
        return sample

    file_count = len(media_sample.suffixes)
    files = list(zip(media_sample.suffixes, media_sample.sizes, contents[:file_count], strict=True))
    sample.members = [
        Member(name=(key + suffix).encode(), type_flag=FILE, content=data, archive_index=0)
        for suffix, _, data in files
    ]
    key_only_url = None  # The file that provides the key, and whose content is in a path column.
    if metadata_row and not metadata_row.has_file_name:
        key_only_url = metadata_row.references[0].url
    try:
        if metadata_row:
            extra_values |= _load_metadata(metadata_row, contents[file_count:])
        for suffix, listed_size, data in files:
            if media_sample.stem + suffix != key_only_url:
                _add_field(sample, _get_field_name(suffix), listed_size, data)
    except InvalidValueError as error:
        sample.error = error
    return sample


def _load_metadata(row: MetadataRow, contents: list[bytes]) -> dict[str, Any]:
    """Return the values of `row`, with the `contents` of its references instead of their paths."""
    values: Any = (
        pickle.loads(row.pickled_values) if row.pickled_values else decode_json(row.json_values.encode())
    )
    for reference, data in zip(row.references, contents, strict=True):
        if reference.size is None:
            raise InvalidValueError(
                "missing file",
                f"its metadata references {reference.url}, which does not exist. Add the file, or rename the "
                "column so that it does not end in _file_name.",
            )
        try:
            _validate_content(reference.url.rpartition(".")[2].lower(), reference.size, data)
        except InvalidValueError as error:
            raise InvalidValueError(error.reason, f"in {reference.url}, {error.detail}") from None
        *parent_keys, last_key = reference.value_path
        reduce(getitem, parent_keys, values)[last_key] = data
    return dict(values)


def _add_field(sample: Sample, field: str, listed_size: int, data: bytes) -> None:
    if field in sample.fields or field in (sample.extra_values or ()):
        raise InvalidValueError(
            "repeated field", f'it has the field "{field}" twice. Rename a file, or the metadata column.'
        )
    extension = field.rpartition(".")[2]
    _validate_content(extension, listed_size, data)
    sample.fields[field] = data.removeprefix(BOM_UTF8) if extension == "txt" else data


def _validate_content(extension: str, listed_size: int, data: bytes) -> None:
    if len(data) != listed_size:
        detail = f"its size differs from the listed {listed_size:,} bytes. Run again once it is complete."
        raise InvalidValueError("changed while it was read", detail)
    if extension in MEDIA_EXTENSIONS:
        try:
            _validate_media(data, expects_image=extension in IMAGE_EXTENSIONS)
        except (OSError, SyntaxError, ValueError) as error:
            raise InvalidValueError(f"damaged {extension}", f"{str(error).rstrip('.')}.") from None


def _validate_media(data: bytes, expects_image: bool) -> None:
    """Check the signature and the length. Only the rules `image`, `audio` and `video` decode every file."""
    trailer = _TRAILERS_BY_SIGNATURE.get(data[:2])
    if expects_image and trailer and data.endswith(trailer):
        return
    media_type = detect_media_type(data)
    if media_type is None or (media_type == "image") != expects_image:
        diagnosis = diagnose_content(data[:SNIFF_BYTES])
        raise ValueError(
            diagnosis or f"its content does not match its extension: it begins with {data[:16]!r}"
        )
    validate_not_truncated(data)
    if trailer:
        measure_image(data)

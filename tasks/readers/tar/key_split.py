"""Detect keys that contain dots. Splitting at the first dot would merge `22.05.png` and `22.06.png`.

Such keys produce field names with dots, and so does a legitimate `a.seg.png`. Statistics over the shard
distinguish them: legitimate dotted fields are few, and occur together with a field that has no dot. If the
result is ambiguous, the user must set `key_split`.
"""

from collections import Counter, defaultdict

from shardmill.errors import BadShardError
from shardmill.phrases import format_count, format_list
from shardmill.tasks.readers.tar.members import format_member_name
from shardmill.tasks.readers.tar.samples import Sample

_MAX_PLAUSIBLE_FIELDS = 32

FieldNames = tuple[str, ...]
"""The field names of one sample, in order."""


class KeySplitValidator:
    """Collects field statistics of one shard whose member names were split at the first dot."""

    def __init__(self) -> None:
        self._sample_count = 0
        self._last_dot_sample_count = 0
        self._field_counts: Counter[str] = Counter()
        self._dotted_examples: dict[str, tuple[bytes, FieldNames]] = {}
        """For each dotted field, the key and fields of the first sample that has it."""
        self._has_fully_dotted_sample = False
        """Whether some sample has only dotted fields."""

    def add_samples(self, samples: list[Sample]) -> None:
        """Update the statistics.

        Args:
            samples: The shard's next samples.

        Raises:
            BadShardError: If the samples so far suggest that keys contain dots.
        """
        sample_counts = Counter(tuple(sample.fields) for sample in samples)
        first_keys = {tuple(sample.fields): sample.key for sample in reversed(samples)}
        self._sample_count += len(samples)
        for fields, sample_count in sample_counts.items():
            self._field_counts.update(dict.fromkeys(fields, sample_count))
            self._last_dot_sample_count += sample_count * len(_group_by_stem(fields))
            dotted_fields = [field for field in fields if _get_stem(field)]
            self._has_fully_dotted_sample |= len(dotted_fields) == len(fields)
            for field in dotted_fields:
                self._dotted_examples.setdefault(field, (first_keys[fields], fields))
        for fields in sample_counts:
            if _has_nested_sample(fields):
                evidence = "some of its samples appear to contain a second sample"
                raise self._create_error(evidence, first_keys[fields], fields)
        self._validate_optional_fields()

    def finish(self) -> None:
        """Check the complete shard. `cat.1.jpg` to `dog.999.jpg` would be a few huge, uniform samples.

        Raises:
            BadShardError: If numbered fields outnumber the samples.
        """
        numbered_fields = list(filter(_is_numbered, self._dotted_examples))
        max_field_count = max(_MAX_PLAUSIBLE_FIELDS, self._sample_count)
        if self._has_fully_dotted_sample and len(numbered_fields) > max_field_count:
            key, fields = self._dotted_examples[numbered_fields[0]]
            raise self._create_error("it would have more fields than samples", key, fields)

    def _validate_optional_fields(self) -> None:
        """Check the dotted fields that some samples lack."""
        optional_fields = [
            field for field in self._dotted_examples if self._field_counts[field] < self._sample_count
        ]
        if not optional_fields:
            return
        has_common_field = self._sample_count in self._field_counts.values()
        are_standalone = self._has_fully_dotted_sample and (
            any(map(_is_numbered, optional_fields)) or not has_common_field
        )
        occurrence_count = sum(self._field_counts[field] for field in optional_fields)
        are_rare = 10 * occurrence_count < len(optional_fields) * self._sample_count
        if are_standalone or (are_rare and len(optional_fields) > _MAX_PLAUSIBLE_FIELDS):
            key, fields = self._dotted_examples[optional_fields[0]]
            raise self._create_error("its field names vary from sample to sample", key, fields)

    def _create_error(self, evidence: str, key: bytes, fields: FieldNames) -> BadShardError:
        last_dot_samples = format_list(
            _format_sample(key, stem, extensions) for stem, extensions in _group_by_stem(fields).items()
        )
        return BadShardError(
            f"{evidence}, so it is ambiguous which dot ends a key. Of the members so far, --key-split first "
            f"makes {format_count(self._sample_count, 'sample')}, such as "
            f"{_format_sample(key, '', list(fields))}. --key-split last makes "
            f"{format_count(self._last_dot_sample_count, 'sample')}, and splits that sample into "
            f"{last_dot_samples}. Pass the correct option."
        )


def _format_sample(key: bytes, stem: str, fields: list[str]) -> str:
    full_key = key + f".{stem}".encode() if stem else key
    return f"{format_member_name(full_key)} ({format_list(field[:60] for field in fields)})"


def _group_by_stem(fields: FieldNames) -> dict[str, list[str]]:
    """Return the extensions for each stem. Splitting at the last dot makes each stem a separate sample."""
    extensions_by_stem = defaultdict(list)
    for field in fields:
        stem, _, extension = field.rpartition(".")
        extensions_by_stem[stem].append(extension)
    return extensions_by_stem


def _has_nested_sample(fields: FieldNames) -> bool:
    """Return whether all undotted fields repeat under one stem, as with the keys `a01` and `a01.1`.

    A single field that repeats under a non-numeric stem is a mask or a depth map: `png` and `seg.png`.
    """
    extensions_by_stem = _group_by_stem(fields)
    undotted_fields = set(extensions_by_stem.pop("", ()))
    if not undotted_fields:
        return False
    return any(
        undotted_fields.issubset(extensions) and (len(undotted_fields) > 1 or stem.isdecimal())
        for stem, extensions in extensions_by_stem.items()
    )


def _get_stem(field: str) -> str:
    """Return the part of `field` before its extension, ignoring `.gz`."""
    return field.removesuffix(".gz").rpartition(".")[0]


def _is_numbered(field: str) -> bool:
    return any(map(str.isdigit, _get_stem(field)))

"""The settings that a root stores, and their fingerprint. Both depend on the files that transforms read.

Chunks with different fingerprints never share a version. So equal settings must give the same bytes in every
release, or runs could not append to existing datasets.
"""

import json
from collections.abc import Mapping, Set
from datetime import date
from typing import Any

import xxhash

from shardmill.format.vocabulary import get_tokenize_entries
from shardmill.tasks.config.media_revision import get_media_revision
from shardmill.tasks.config.settings import FINGERPRINTED_FIELDS, LABEL_RULES_KEY, STORED_FIELDS, Settings
from shardmill.tasks.config.tokenize import Tokenize
from shardmill.tasks.config.user_code import compute_code_digest, compute_file_digest
from shardmill.tasks.transforms.tokens.definition import compute_vocabulary_digest
from shardmill.tasks.transforms.tokens.files import read_definition
from shardmill.tasks.transforms.tokens.template_files import read_templates
lazy from shardmill.tasks.transforms.tokens.template import compile_template


def build_stored_settings(settings: Settings) -> dict[str, Any]:
    """Serialise `settings` for a root. `Settings.restore` is the inverse.

    Args:
        settings: The settings of a run.

    Returns:
        All that is needed to convert a source again, the vocabularies' digests, and the fingerprint.

    Raises:
        UsageError: If a function, tokenizer or file that `settings` names cannot be loaded.
    """
    stored = _dump_fields(settings, STORED_FIELDS)
    if settings.tokenize:
        tokenizers = [entry.tokenizer for entry in settings.tokenize]
        digests = [compute_vocabulary_digest(name, read_definition(name)) for name in tokenizers]
        stored["vocabulary"] = _unwrap_single(digests)
    stored["fingerprint"] = compute_fingerprint(settings)
    return stored


def compute_fingerprint(settings: Settings) -> str:
    """Hash the settings that determine the rows, with the code and the files that they name.

    Args:
        settings: The settings of a run.

    Returns:
        A hexadecimal digest that changes whenever the same source could give other rows.

    Raises:
        UsageError: If a function, tokenizer or file that `settings` names cannot be loaded.
    """
    values = _dump_fields(settings, FINGERPRINTED_FIELDS)
    if settings.reader:
        values["reader"] = [settings.reader, compute_code_digest(settings.reader)]
    if settings.transform:
        values["transform"]["code"] = settings.transform.compute_digest()
        if settings.transform.depends_on:
            values["transform"]["depends_on"] = list(map(compute_file_digest, settings.transform.depends_on))
    if settings.tokenize:
        values["tokenize"] = _unwrap_single(list(map(_dump_with_file_digests, settings.tokenize)))
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


def resolve_template_date(settings: Settings, stored: Mapping[str, Any]) -> Settings:
    """Set `date` in each `tokenize` entry that has none, and whose chat template prints it.

    Args:
        settings: The settings of a run.
        stored: The settings in the dataset's root. If they hold no date, today's is used.

    Returns:
        A copy with the date, or `settings` itself if no entry needs one.

    Raises:
        UsageError: If a chat template cannot be read or compiled.
    """
    if settings.label_rules_version == 1 or not any(map(_needs_date, settings.tokenize)):
        return settings
    stored_dates = [entry["date"] for entry in get_tokenize_entries(stored) if "date" in entry]
    template_date = date.fromisoformat(stored_dates[0]) if stored_dates else date.today()
    entries = [
        entry.model_copy(update={"date": template_date}) if _needs_date(entry) else entry
        for entry in settings.tokenize
    ]
    return settings.model_copy(update={"tokenize": entries})


def _dump_fields(settings: Settings, field_names: Set[str]) -> dict[str, Any]:
    included_names = set(field_names)
    if settings.key_split == "first":  # It gives the same rows as the default.
        included_names.remove("key_split")
    if settings.unique and not settings.unique.keep:  # It changes no row.
        included_names.remove("unique")
    # Without defaults, so that adding a setting leaves existing fingerprints unchanged.
    values = settings.model_dump(mode="json", include=included_names, exclude_defaults=True)
    if settings.tokenize:
        values["tokenize"] = _unwrap_single([entry.to_stored() for entry in settings.tokenize])
    if settings.chat_columns and settings.label_rules_version > 1:
        values[LABEL_RULES_KEY] = settings.label_rules_version
    media_revision = get_media_revision(settings)
    if media_revision:
        values["media_revision"] = media_revision
    return values


def _dump_with_file_digests(entry: Tokenize) -> dict[str, Any]:
    """Return the stored form of `entry`, with each file's name replaced by the digest of its content."""
    values = entry.to_stored()
    values["tokenizer"] = xxhash.xxh3_128_hexdigest(read_definition(entry.tokenizer))
    if entry.chat:
        values["template"] = read_templates(entry.tokenizer, entry.template).digest
    return values


def _unwrap_single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _needs_date(entry: Tokenize) -> bool:
    if not entry.chat or entry.date:
        return False
    templates = read_templates(entry.tokenizer, entry.template)
    sources = templates.plain, templates.for_tools
    return any(compile_template(entry.tokenizer, source).reads_date for source in sources)

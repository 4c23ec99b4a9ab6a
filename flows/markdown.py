"""Render a run's report as Markdown, for a Prefect artifact.

Text that comes from the data (paths, column names, reasons) goes into code spans, in which Markdown parses no
link, image or HTML. It never goes into a table, whose cells end at a `|` even inside a code span.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from shardmill.format.display import escape_control_characters
from shardmill.sizes import format_size
from shardmill.storage.urls import redact_text
from shardmill.tasks.report import Report

MAX_ITEMS = 50
MAX_CHARACTERS = 500
_ALWAYS_SHOWN_COUNTS = ("Rows added", "Rows rejected", "Shards converted")


def render_report(report: Report) -> str:
    """Render an ingestion's report.

    Args:
        report: The report of a completed, failed or dry run.

    Returns:
        A Markdown document of bounded size.
    """
    sections = [_format_headline(report)]
    if report.dry_run:
        for action, urls in report.plan.items():
            if action != "vanished":
                sections.append(format_section(f"To {action}", map(format_code_span, urls)))
    else:
        sections.append(_format_statistics(report))
    sections += (format_section(title, items) for title, items in _list_details(report).items())
    return "\n\n".join(filter(None, sections))


def format_code_span(value: object) -> str:
    """Format a value as one code span.

    Args:
        value: Its text is redacted, escaped, and truncated to `MAX_CHARACTERS`.

    Returns:
        The text, delimited by more backticks than any run of them in it.
    """
    text = escape_control_characters(redact_text(str(value)))
    if len(text) > MAX_CHARACTERS:
        text = f"{text[:MAX_CHARACTERS]}…"
    if text and "`" not in text:
        return f"`{text}`"
    delimiter = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{delimiter} {text} {delimiter}"


def format_section(title: str, items: Iterable[str]) -> str:
    """Format a list under a heading.

    Args:
        title: The heading.
        items: The Markdown of each item. Those after `MAX_ITEMS` are only counted.

    Returns:
        The section, or an empty string if there are no items.
    """
    lines = [f"- {item}" for item in items]
    if len(lines) > MAX_ITEMS:
        lines[MAX_ITEMS:] = [f"- and {len(lines) - MAX_ITEMS:,} more"]
    return "\n".join([f"### {title}\n", *lines]) if lines else ""


def _format_headline(report: Report) -> str:
    dataset = format_code_span(report.dataset)
    if report.error:
        paragraphs = [format_code_span(line.strip()) for line in report.error.splitlines() if line.strip()]
        return "\n\n".join(["## Failed: nothing was published", dataset, *paragraphs])
    if report.dry_run:
        return f"## Dry run: nothing was changed\n\n{dataset}"
    if report.published:
        return f"## Published version {report.version}\n\n{dataset} has {report.rows:,} rows."
    return f"## Nothing to publish\n\n{dataset} has {report.rows:,} rows."


def _format_statistics(report: Report) -> str:
    counts = {
        "Rows added": report.rows_added,
        "Rows removed": report.rows_removed,
        "Rows rejected": report.rows_rejected,
        "Rows dropped by the transform": report.rows_dropped,
        "Rows dropped as duplicates": report.rows_duplicate,
        "Rows left out as deleted": report.rows_deleted,
        "Unique values lost": report.values_lost,
        "Shards converted": report.shards_converted,
        "Shards taken from an earlier run": report.shards_resumed,
        "Shards unchanged": report.shards_skipped,
        "Shards rejected": report.shards_rejected,
    }
    rows = [
        f"| {name} | {count:,} |" for name, count in counts.items() if count or name in _ALWAYS_SHOWN_COUNTS
    ]
    seconds = max(report.seconds, 0.001)
    rate = format_size(report.bytes_read / seconds)
    throughput = f"{format_size(report.bytes_read)} in {seconds:,.1f} s, {rate}/s"
    return "\n".join(["| This run | |", "|:--|--:|", *rows, f"| Throughput | {throughput} |"])


def _list_details(report: Report) -> dict[str, Iterable[str]]:
    """Return the items of each section, by title."""
    skipped_members = {url: ", ".join(names) for url, names in report.skipped_members.items()}
    return {
        "Rejected shards": _format_pairs(report.rejected_shards),
        "Waiting for a later run": _format_pairs(report.waiting),
        "Rejected rows by reason": _format_counts(report.rejects_by_reason),
        "New columns": _format_pairs(report.new_columns),
        "Changed columns": _format_pairs(report.changed_columns),
        "Columns stored as JSON": map(format_code_span, report.json_columns),
        "Fields that some rows lack": _format_counts(report.missing_fields),
        "Identical sources": (", ".join(map(format_code_span, urls[:5])) for urls in report.duplicates),
        f"Tar members in no sample: {report.members_skipped:,}": _format_pairs(skipped_members),
        "Vanished, but kept without prune": map(format_code_span, report.plan.get("vanished", [])),
        "Emptied, but kept without prune": map(format_code_span, report.plan.get("emptied", [])),
        "Ignored files": map(format_code_span, report.ignored),
    }


def _format_pairs(mapping: Mapping[str, object]) -> Iterator[str]:
    for name, value in mapping.items():
        yield f"{format_code_span(name)}: {format_code_span(value)}"


def _format_counts(counts: Mapping[str, int]) -> Iterator[str]:
    for name, count in sorted(counts.items(), key=lambda item: -item[1]):
        yield f"{format_code_span(name)}: {count:,}"

"""The report: one HTML page, without scripts or external resources."""

from collections.abc import Iterator
from itertools import islice

import jinja2
import pyarrow as pa

from shardmill.format.display import escape_control_characters, format_cell, get_python_value
from shardmill.format.version import Version
from shardmill.inspect.media import render_media_elements
from shardmill.inspect.overview import COLUMN_TABLE_HEADERS, Overview
from shardmill.inspect.sample import iter_histograms, sample_blocks, select_evenly_spaced
from shardmill.offsets import compute_prefix_sums, find_interval
from shardmill.phrases import format_count
from shardmill.sizes import format_size
from shardmill.table.history import read_roots
from shardmill.table.rejects import count_rejects

_MAX_CHARTS = 60
_MAX_SAMPLE_ROWS = 8
_MAX_SAMPLE_COLUMNS = 24
_MAX_CELL_CHARACTERS = 200
_MAX_REJECT_ENTRIES = 15
_MAX_VERSIONS = 60


def render_page(version: Version) -> str:
    """Render the report, from the manifests and a bounded sample of blocks.

    Args:
        version: The open version.

    Returns:
        The HTML document.

    Raises:
        StorageError: If a file of the dataset cannot be read.
    """
    overview = Overview.from_version(version)
    blocks = sample_blocks(version)
    histograms = list(islice(iter_histograms(blocks), _MAX_CHARTS + 1))
    reject_counts = _count_reject_reasons(version)
    version_indices = select_evenly_spaced(version.root.version, _MAX_VERSIONS)
    roots = read_roots(version.store, [index + 1 for index in version_indices])
    end_roots = roots if len(roots) == 1 else [roots[0], roots[-1]]
    return _load_template().render(
        dataset_name=overview.dataset.rpartition("/")[2],
        overview=overview,
        column_headers=COLUMN_TABLE_HEADERS,
        charts=histograms[:_MAX_CHARTS],
        sampling_note=_describe_sampling(sum(map(len, blocks)), overview.rows, len(histograms)),
        reject_counts=reject_counts,
        rejected_shards=list(islice(overview.rejected_shards.items(), _MAX_REJECT_ENTRIES)),
        growth_bars=[(f"version {root.version}, {root.created[:10]}", root.row_count) for root in roots],
        growth_axis=[f"version {root.version}: {format_count(root.row_count, 'row')}" for root in end_roots],
        sample_headers=version.columns.schema.names[:_MAX_SAMPLE_COLUMNS],
        sample_rows=list(_iter_sample_rows(blocks)),
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else escape_control_characters(value),
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(format_integer="{:,}".format, format_size=format_size)
    return environment.get_template("page.html")


def _describe_sampling(sampled_row_count: int, row_count: int, histogram_count: int) -> str:
    description = "From all rows."
    if sampled_row_count != row_count:
        description = f"From a sample of {format_count(sampled_row_count, 'row')}."
    if histogram_count > _MAX_CHARTS:
        description += f" The first {_MAX_CHARTS} columns."
    return description


def _count_reject_reasons(version: Version) -> list[tuple[str, int]]:
    """Return the count for each reason, with those after `_MAX_REJECT_ENTRIES` merged into one entry."""
    counts = list(count_rejects(version.store, version.root).items())
    other_counts = [count for _, count in counts[_MAX_REJECT_ENTRIES:]]
    if other_counts:
        counts[_MAX_REJECT_ENTRIES:] = [(format_count(len(other_counts), "other reason"), sum(other_counts))]
    return counts


def _iter_sample_rows(blocks: list[pa.RecordBatch]) -> Iterator[list[object]]:
    if not blocks:
        return
    block_starts = compute_prefix_sums([block.num_rows for block in blocks])
    for sample_index in select_evenly_spaced(int(block_starts[-1]), _MAX_SAMPLE_ROWS):
        block_index = find_interval(block_starts, sample_index)
        row_index = sample_index - int(block_starts[block_index])
        yield [_render_cell(array, row_index) for array in blocks[block_index].columns[:_MAX_SAMPLE_COLUMNS]]


def _render_cell(array: pa.Array, row_index: int) -> object:
    """Return text or, for media, a mapping that the template's `render_table` recognizes."""
    elements = render_media_elements(get_python_value(array, row_index))
    if elements:
        return {"elements": elements}
    return format_cell(array, row_index, _MAX_CELL_CHARACTERS)

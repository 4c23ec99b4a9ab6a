"""The step that applies the `resize` setting."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.columns import resolve_column_settings
from shardmill.media.files import get_file_bytes, is_file_type
from shardmill.media.resize import ModeRequiredError, resize_image
from shardmill.tasks.config.resize import Resize
from shardmill.tasks.validation.fields import with_column
from shardmill.tasks.validation.media import map_media_column, select_key
from shardmill.tasks.validation.violations import RejectedRowError, Violations


def resize_images(
    settings: Mapping[str, Resize], batch: pa.RecordBatch, violations: Violations
) -> pa.RecordBatch:
    """Downscale images, and record their original sizes.

    Args:
        settings: The `resize` setting.
        batch: The rows.
        violations: Receives the rows whose images do not decode, or need a `mode`.

    Returns:
        The same rows, with `COLUMN_original_width` and `COLUMN_original_height` for each resized column. An
        existing column of that name is kept, so that resizing a resized dataset preserves the first size.

    Raises:
        UsageError: If a column in `settings` does not hold files.
    """
    for name, setting in resolve_column_settings(settings, batch.schema.names).items():
        array = batch[name]
        if not is_file_type(array.type):
            raise UsageError(f'resize names "{name}", which does not hold the bytes of images.')
        results = map_media_column(partial(_resize_files, name, setting), "image", name, array, violations)
        batch = with_column(batch, name, pa.array(select_key(results, "file"), array.type))
        for dimension in ("width", "height"):
            size_column = f"{name}_original_{dimension}"
            if size_column not in batch.schema.names:
                batch = batch.append_column(size_column, pa.array(select_key(results, dimension)))
    return batch


def _resize_files(name: str, setting: Resize, value: Any) -> Any:
    """Return the new `file` and the original `width` and `height` of each file in one row's value."""
    if isinstance(value, list):
        return [_resize_files(name, setting, item) for item in value]
    original = get_file_bytes(value)
    if original is None:
        return {"file": value, "width": None, "height": None}
    try:
        data, width, height = resize_image(original, setting.size, setting.mode)
    except ModeRequiredError as error:
        reason = f'"{name}" needs a resize mode'
        raise RejectedRowError(reason, f'Resizing "{name}" needs a mode: {error}.') from None
    file = value | {"bytes": data} if isinstance(value, dict) else data
    return {"file": file, "width": width, "height": height}

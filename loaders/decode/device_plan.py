"""Plan the decoding of a step's JPEGs on a device. It needs no torch, so a subprocess can run it.

`device_images.py` executes the plan. It decodes a *chunk* of images in one call, and concatenates their
pixels. For each *group* of crops of similar size, it then copies the crops' lines into one padded canvas, and
applies crop, flip and antialiased resize as two batched matrix products.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.loaders.decode.columns import Decode
from shardmill.loaders.decode.crop import Crop
from shardmill.loaders.decode.image import DecodeImage
from shardmill.loaders.decode.tasks import DecodePool, DecodeTask, Failures, decode_column
from shardmill.loaders.plan.arrays import Indices
from shardmill.offsets import compute_prefix_sums, group_by_size
lazy from shardmill.loaders.decode import jpeg

MAX_SIDE = 4096
MAX_IMAGE_PIXELS = 1 << 22
"""A larger image decodes faster on the CPU, which skips most of its resolution."""

_CHUNK_PIXELS = 56 << 20
_MAX_CANVAS_PIXELS = 24 << 20
_MIN_CANVAS_PIXELS = 4 << 20
"""Below this, the padding of smaller crops costs less than the kernel launches of another group."""
_CANVAS_ALIGNMENT = 8
"""Tensor cores need it."""
_COMMENT_MARKER = 0xFE


class AxisFilter(NamedTuple):
    """The nonzero entries of a resize matrix for each image, as `[images, output size, taps]`."""

    indices: NDArray[np.int16]
    weights: NDArray[np.float32]
    canvas_size: int


class CropGroup(NamedTuple):
    """Crops of similar size, which are resized in one canvas."""

    row_indices: Indices
    line_offsets: NDArray[np.int32]
    """Where each canvas line starts in the chunk's pixels, as `[images, canvas height, channels]`."""
    horizontal: AxisFilter
    vertical: AxisFilter


class ImageChunk(NamedTuple):
    """The images that one call decodes, and the groups in which they are resized."""

    row_indices: list[int]
    groups: list[CropGroup]


class EncodedImages(NamedTuple):
    """One column of a step, whose baseline JPEGs have yet to be decoded."""

    task: DecodeTask
    """For the rows as uint8, on the CPU."""
    decoder: DecodeImage
    chunks: list[ImageChunk]
    cpu_row_indices: Indices
    cpu_pixels: NDArray[np.uint8] | None
    """The other rows, already decoded."""


def is_device_column(decoder: Decode, data_type: pa.DataType) -> bool:
    """Return whether `plan_images` applies: each row is one file, and a batch is one 8-bit tensor.

    Args:
        decoder: The column's decoder.
        data_type: The column's stored type.
    """
    if type(decoder) is not DecodeImage or not decoder.stacks or decoder.mode == "raw":
        return False
    if pa.types.is_struct(data_type):
        data_type = data_type.field("bytes").type
    return bool(data_type == pa.binary())


def get_file_bytes(files: pa.LargeBinaryArray) -> tuple[NDArray[np.uint8], Indices]:
    """Return the bytes of an array of files, and the offsets of each.

    Args:
        files: One value for each file. Both results share its memory.
    """
    _, offsets, data = files.buffers()
    return np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64, len(files) + 1, 8 * files.offset)


def plan_images(task: DecodeTask, pool: DecodePool, failures: Failures) -> EncodedImages | None:
    """Plan the baseline JPEGs, and decode the other files on the CPU.

    The files are changed in place, so they must be a private copy.

    Args:
        task: One column of a step, with its decoder and its rows' seeds.
        pool: Runs the decoding tasks, and allocates their output.
        failures: Receives each row that fails, by its index.

    Returns:
        The plan for `decode_images`, or None if a file is null.
    """
    decoder, files = task.decoder, task.values
    assert isinstance(decoder, DecodeImage)
    if pa.types.is_struct(files.type):
        files = files.flatten()[files.type.get_field_index("bytes")]
    if files.null_count:
        return None
    task = task._replace(values=files, decoder=replace(decoder, mean=None, std=None, dtype=None))
    data, offsets = get_file_bytes(files)
    device_rows, cpu_rows, shapes, crops = [], [], [], []
    data_view, boundaries = memoryview(data), offsets.tolist()
    for row_index, seed in enumerate(task.seeds):
        file = data_view[boundaries[row_index] : boundaries[row_index + 1]]
        header = jpeg.parse_header(file)
        if header is None or not _is_decodable_on_device(decoder, file, header):
            cpu_rows.append(row_index)
            continue
        for exif_offset in header.exif_offsets:  # torchcodec would apply the orientation unasked.
            file[exif_offset + 1] = _COMMENT_MARKER
        device_rows.append(row_index)
        shapes.append((header.height, header.width))
        crops.append(decoder.choose_crop(header.width, header.height, seed))
    chunks = []
    for images in group_by_size((height * width for height, width in shapes), _CHUNK_PIXELS):
        chunk = slice(images.start, images.stop)
        groups = _plan_groups(np.array(device_rows[chunk]), np.array(shapes[chunk]), crops[chunk], decoder)
        chunks.append(ImageChunk(device_rows[chunk], list(groups)))
    cpu_pixels = decode_rows_on_cpu(task, cpu_rows, pool, failures)
    return EncodedImages(task, decoder, chunks, np.array(cpu_rows, np.int64), cpu_pixels)


def decode_rows_on_cpu(
    task: DecodeTask, row_indices: list[int], pool: DecodePool, failures: Failures
) -> NDArray[np.uint8] | None:
    """Return these rows as one array, or None if none of them decodes.

    Args:
        task: One column of a step, with its decoder and its rows' seeds.
        row_indices: Indices into `task.values`, in output order.
        pool: Runs the decoding tasks, and allocates their output.
        failures: Receives each row that fails, by its index.
    """
    if not row_indices:
        return None
    subset = task._replace(
        values=task.values.take(row_indices), seeds=[task.seeds[row] for row in row_indices]
    )
    subset_failures: Failures = {}
    column = decode_column(subset, pool, subset_failures)
    for index, failure in subset_failures.items():
        failures.setdefault(row_indices[index], failure)
    return column.get_stack(subset_failures)


def _is_decodable_on_device(decoder: DecodeImage, file: memoryview, header: jpeg.JpegHeader) -> bool:
    width, height = header.width, header.height
    if not header.is_baseline or max(width, height) > MAX_SIDE or width * height > MAX_IMAGE_PIXELS:
        return False
    try:
        return not decoder.needs_rotation(file, header)
    except Exception:  # The CPU decoder reports it as the row's failure.
        return False


def _plan_groups(
    row_indices: Indices, shapes: Indices, crops: Sequence[Crop], decoder: DecodeImage
) -> Iterator[CropGroup]:
    output_height, output_width = decoder.output_shape
    lefts, tops, steps_x, steps_y, _, _, flips = np.array(crops, float).T
    heights, widths = shapes.T
    image_offsets = compute_prefix_sums(decoder.channel_count * heights * widths)
    # The intermediate results are at least as large as the output.
    crop_sizes = np.stack([steps_y.clip(min=1) * output_height, steps_x.clip(min=1) * output_width], 1)
    for images in _group_by_size(crop_sizes):
        first_x, horizontal = _build_filter(lefts[images], steps_x[images], widths[images], output_width)
        first_y, vertical = _build_filter(tops[images], steps_y[images], heights[images], output_height)
        is_flipped = flips[images] > 0
        for taps in (horizontal.indices, horizontal.weights):
            taps[is_flipped] = taps[is_flipped, ::-1]
        # A line may run past its image's edge, into pixels whose weight is 0.
        height, width = heights[images, None], widths[images, None]
        y = np.minimum(first_y[:, None] + np.arange(vertical.canvas_size), height - 1)
        line_starts = (image_offsets[images] + first_x)[:, None] + y * width
        plane_offsets = np.arange(decoder.channel_count) * height * width
        line_offsets = line_starts.astype(np.int32)[:, :, None] + plane_offsets.astype(np.int32)[:, None, :]
        yield CropGroup(row_indices[images], line_offsets, horizontal, vertical)


def _group_by_size(sizes: NDArray[Any]) -> Iterator[Indices]:
    """Group crops whose longer sides are within a factor of 1.5, so that none inflates a large canvas."""
    longer_sides = sizes.max(1)
    remaining = (-longer_sides).argsort(kind="stable")
    while len(remaining):
        canvas_pixels = np.maximum.accumulate(sizes[remaining]).prod(1) * np.arange(1, len(remaining) + 1)
        is_similar = 1.5 * longer_sides[remaining] > longer_sides[remaining[0]]
        fits = (is_similar | (canvas_pixels < _MIN_CANVAS_PIXELS)) & (canvas_pixels < _MAX_CANVAS_PIXELS)
        image_count = max(1, np.count_nonzero(fits))
        yield remaining[:image_count]
        remaining = remaining[image_count:]


def _build_filter(
    starts: NDArray[Any], steps: NDArray[Any], source_sizes: Indices, output_size: int
) -> tuple[Indices, AxisFilter]:
    """Return the first source pixel that each image needs, and the antialiased bilinear filter from there.

    As in Pillow and torchvision, the filter is a triangle that is cut off at the image's edge.
    """
    radii = steps.clip(min=1).astype(np.float32)[:, None]
    centers = (starts[:, None] + (np.arange(output_size) + 0.5) * steps[:, None] - 0.5).astype(np.float32)
    # The taps are the first axis here, since NumPy is slow along a short last axis.
    taps = np.arange(np.ceil(2 * radii.max()), dtype=np.float32)[:, None, None]
    positions = np.floor(centers - radii) + 1 + taps
    indices = positions.clip(0, source_sizes[:, None].astype(np.float32) - 1)
    weights = (1 - np.abs(positions - centers) / radii).clip(min=0) * (indices == positions)
    weights /= weights.sum(0)
    first_indices = indices[0, :, 0].astype(np.int64)
    canvas_indices = (indices - indices[0, :, :1]).astype(np.int16)
    canvas_size = -(-(int(canvas_indices.max()) + 1) // _CANVAS_ALIGNMENT) * _CANVAS_ALIGNMENT
    tap_indices, tap_weights = (
        np.ascontiguousarray(np.moveaxis(array, 0, 2)) for array in (canvas_indices, weights)
    )
    return first_indices, AxisFilter(tap_indices, tap_weights, canvas_size)

"""Decode, crop, flip and normalise a step's JPEGs on a device, as `device_plan.py` has planned.

Every torch call contends with the training thread for the GIL, so no step here makes a call for each image.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from torchcodec.decoders import decode_jpeg

from shardmill.loaders.decode.device_plan import (
    MAX_SIDE,
    AxisFilter,
    CropGroup,
    EncodedImages,
    decode_rows_on_cpu,
    get_file_bytes,
)
from shardmill.loaders.decode.tasks import DecodePool, Failures
from shardmill.loaders.dtypes import to_tensor

Upload = Callable[[NDArray[Any]], torch.Tensor]


def decode_images(
    images: EncodedImages, device: torch.device, upload: Upload, failures: Failures
) -> torch.Tensor:
    """Return the batch on `device`. It runs on the current stream, and adds rows that fail to `failures`.

    Args:
        images: A result of `plan_images`.
        device: Where the JPEGs are decoded.
        upload: Copies an array to `device`.
        failures: Receives each row that fails, by its index.
    """
    decoder = images.decoder
    data, offsets = get_file_bytes(images.task.values)
    files = to_tensor(data[offsets[0] : offsets[-1]]).split(np.diff(offsets).tolist())
    output = torch.empty(
        len(files), decoder.channel_count, *decoder.output_shape, dtype=torch.uint8, device=device
    )
    if images.cpu_pixels is not None:
        output[upload(images.cpu_row_indices)] = upload(images.cpu_pixels)
    for chunk in images.chunks:
        try:
            pixels = _decode_chunk([files[row] for row in chunk.row_indices], decoder.mode, device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # nvJPEG fails the whole call, and does not say for which file.
            cpu_pixels = decode_rows_on_cpu(images.task, chunk.row_indices, DecodePool(), failures)
            if cpu_pixels is not None:
                output[upload(np.array(chunk.row_indices))] = upload(cpu_pixels)
            continue
        for group in chunk.groups:
            output[upload(group.row_indices)] = _resize_group(pixels, group, upload)
        del pixels
    if not decoder.is_float:
        return output
    factors, shifts = upload(np.array(decoder.compute_normalization(), np.float32)[..., None, None])
    normalized = torch.empty_like(output, dtype=getattr(torch, str(decoder.dtype)))
    return torch.addcmul(shifts, output, factors, out=normalized)


def probe_decoder(device: torch.device) -> None:
    """Decode one small image.

    Args:
        device: The device to test.

    Raises:
        RuntimeError: If this build of torchcodec cannot use `device`.
    """
    file = simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8))
    decode_jpeg([to_tensor(np.frombuffer(file, np.uint8))], device=device)


def _decode_chunk(files: list[torch.Tensor], mode: Any, device: torch.device) -> torch.Tensor:
    """Return the images' pixels end to end, followed by padding for the last canvas line."""
    if device.type == "cuda":
        # nvJPEG writes on a stream of its own, to memory that this stream's pending kernels may have freed.
        _wait_for_stream()
    decoded = decode_jpeg(files, mode=mode.upper(), device=device)
    padding = torch.empty(2 * MAX_SIDE, dtype=torch.uint8, device=device)
    pixels: torch.Tensor = torch._utils._flatten_dense_tensors([*decoded, padding])
    return pixels


def _resize_group(pixels: torch.Tensor, group: CropGroup, upload: Upload) -> torch.Tensor:
    image_count, canvas_height, channel_count = group.line_offsets.shape
    dtype = torch.float16 if pixels.is_cuda else torch.float32
    lines = pixels.unfold(0, group.horizontal.canvas_size, 1)
    canvas = lines[upload(group.line_offsets.reshape(image_count, -1))].to(dtype)
    canvas = canvas @ _build_matrices(group.horizontal, dtype, upload).mT
    canvas = _build_matrices(group.vertical, dtype, upload) @ canvas.view(image_count, canvas_height, -1)
    resized = canvas.round_().to(torch.uint8)
    return resized.view(image_count, resized.shape[1], channel_count, -1).transpose(1, 2)


def _build_matrices(axis_filter: AxisFilter, dtype: torch.dtype, upload: Upload) -> torch.Tensor:
    weights = upload(axis_filter.weights).to(dtype)
    matrices = weights.new_zeros(*weights.shape[:2], axis_filter.canvas_size)
    return matrices.scatter_add_(2, upload(axis_filter.indices).long(), weights)


def _wait_for_stream() -> None:
    """Sleep until the current CUDA stream is idle. `Stream.synchronize` would spin on a core."""
    event = torch.cuda.Event(blocking=True)
    event.record()
    event.synchronize()

"""Deliver batches in page-locked memory, or on a device through a side stream, ahead of the training step.

Arrays are staged in torch's page-locked allocator, never in the ring itself. That allocator knows of pending
copies on every stream, including the user's own, and so never reuses memory that one still reads.
"""

import copy
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, MutableMapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, override

import numpy as np
import torch
from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.format.dtypes import to_array
from shardmill.loaders.collate.builder import BuiltSteps
from shardmill.loaders.collate.tensors import convert_column
from shardmill.loaders.decode.device_plan import EncodedImages
from shardmill.loaders.dtypes import to_tensor
from shardmill.loaders.execution.executor import Executor
from shardmill.loaders.execution.prefetch import prefetch_results
from shardmill.loaders.sources.counters import Counters
lazy from shardmill.loaders.decode.device_images import decode_images, probe_decoder

_THREAD_COUNT = 2
"""One thread parses and launches while the other waits for the device."""
_PREFETCH_DEPTH = 3
_SCALAR_TYPES = {bool, bytes, float, int, str, type(None)}

_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
"""They are kept for later passes, since the caching allocator keeps separate memory for each stream."""


def parse_device(device: torch.device | str | int) -> torch.device:
    """Return the `device` option as a `torch.device`.

    Args:
        device: Anything that `torch.device` accepts.

    Raises:
        UsageError: Unless it is the CPU, or an accelerator that this machine has.
    """
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device is {device!r}: {error}") from None
    if parsed.type != "cpu":
        accelerator = torch.accelerator.current_accelerator()
        is_present = accelerator is not None and accelerator.type == parsed.type
        device_count = torch.accelerator.device_count() if is_present else 0
        if (parsed.index or 0) >= device_count:
            raise UsageError(f"device is {device!r}, but PyTorch finds {device_count} {parsed.type} devices.")
    return parsed


def can_decode_on(device: torch.device | None) -> bool:
    """Return whether nvJPEG works on `device`. A failed probe warns, once for each device.

    Args:
        device: The loader's `device` option.
    """
    return device is not None and device.type == "cuda" and torch.version.hip is None and _has_nvjpeg(device)


@cache
def _has_nvjpeg(device: torch.device) -> bool:
    try:
        probe_decoder(device)
    except (ImportError, OSError, RuntimeError) as error:  # Its wheel must match torch's CUDA version.
        warnings.warn(
            f"JPEGs are decoded on the CPU, since torchcodec fails on {device}: {error}", stacklevel=2
        )
        return False
    return True


def create_transfer(device: torch.device | None, pin_memory: bool) -> Transfer | None:
    """Return the transfer for one pass, or None if batches need none. Call it on the training thread.

    Args:
        device: The loader's option. Without an index, the thread's current device is used.
        pin_memory: Whether batches that stay on the CPU are page-locked.
    """
    if device is not None and device.type != "cpu":
        index = torch.accelerator.current_device_index() if device.index is None else device.index
        transfer_type = CudaTransfer if device.type == "cuda" else Transfer
        return transfer_type(torch.device(device.type, index))
    if not pin_memory:
        return None
    if not torch.accelerator.is_available():
        warnings.warn("pin_memory is set, but there is no accelerator: batches are not pinned.", stacklevel=3)
        return None
    return PinningTransfer(torch.accelerator.current_device_index())


class Transfer:
    """Copies batches to a device that has no side streams.

    Args:
        device: Where the tensors arrive.
    """

    pins_memory = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prefetch_steps(self, executor: Executor, counters: Counters) -> Generator[BuiltSteps]:
        """Yield the executor's steps as tensors, which other threads have transferred in advance.

        Args:
            executor: Builds the steps. It is cancelled when the generator closes.
            counters: Receives the statistics of the pass.
        """
        with closing(executor.iter_steps()) as steps:
            jobs = (partial(self._transfer_steps, built, counters) for built in steps)
            yield from prefetch_results(
                jobs, _THREAD_COUNT, _PREFETCH_DEPTH, threading.Event(), executor.cancel
            )

    def deliver(self, batch: Any) -> Any:
        """Transfer whatever `prefetch_steps` has not, such as the results of the user's functions.

        Args:
            batch: Tensors, in any nesting of mutable mappings, lists and tuples.

        Returns:
            The same structure, with the transferred tensors.
        """
        return _map_tensors(batch, "to", lambda value: value.to(self._device))

    def _transfer_steps(self, steps: BuiltSteps, counters: Counters) -> BuiltSteps:
        columns = dict(steps.columns)
        with self._select_stream():
            for name, column in steps.columns.items():
                if isinstance(column, EncodedImages):
                    with counters.measure_stage("decode"):
                        columns[name] = decode_images(column, self._device, self._upload, steps.failures)
            with counters.measure_stage("transfer"):
                return replace(steps, columns=convert_column(columns, self._upload))

    @contextmanager
    def _select_stream(self) -> Iterator[None]:
        yield

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        return to_tensor(array).to(self._device)


class PinningTransfer(Transfer):
    """Leaves batches on the CPU, in page-locked memory.

    Args:
        accelerator_index: The device whose context allocates the memory.
    """

    pins_memory = True

    def __init__(self, accelerator_index: int) -> None:
        super().__init__(torch.device("cpu"))
        self._accelerator_index = accelerator_index

    @override
    def deliver(self, batch: Any) -> Any:
        return pin_batch(batch)

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        # Otherwise this thread would create a context on the first accelerator.
        torch.accelerator.set_device_index(self._accelerator_index)
        return _copy_to_pinned(array)


class CudaTransfer(Transfer):
    """Copies batches to a CUDA device, from page-locked memory and on side streams."""

    pins_memory = True

    @override
    def deliver(self, batch: Any) -> Any:
        return _map_tensors(
            batch, "to", partial(self._deliver_value, torch.cuda.current_stream(self._device))
        )

    def _deliver_value(self, user_stream: torch.cuda.Stream, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.to(self._device)
        if value.is_cpu:
            with self._borrow_stream() as stream:
                value = value.pin_memory().to(self._device, non_blocking=True)
            user_stream.wait_stream(stream)
        value = value.to(self._device)
        value.record_stream(user_stream)  # Otherwise the side stream could reuse it while the step runs.
        return value

    @contextmanager
    def _select_stream(self) -> Iterator[None]:
        torch.cuda.set_device(self._device)
        with self._borrow_stream() as stream:
            yield
            # A blocking event sleeps, where `stream.synchronize()` would spin on a core.
            stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    @contextmanager
    def _borrow_stream(self) -> Iterator[torch.cuda.Stream]:
        streams = _idle_streams[self._device]
        try:
            stream = streams.pop()
        except IndexError:
            stream = torch.cuda.Stream(self._device)
        try:
            with torch.cuda.stream(stream):
                yield stream
        finally:
            streams.append(stream)

    def _upload(self, array: NDArray[Any]) -> torch.Tensor:
        return _copy_to_pinned(array).to(self._device, non_blocking=True)


def pin_batch(batch: Any) -> Any:
    """Copy a batch to page-locked memory.

    Pinned tensors are not copied again. As in PyTorch, an object may define its own `pin_memory`.

    Args:
        batch: Tensors, in any nesting of mutable mappings, lists and tuples.

    Returns:
        The same structure, with its tensors in page-locked memory.
    """
    return _map_tensors(batch, "pin_memory", lambda value: value.pin_memory())


def _copy_to_pinned(array: NDArray[Any]) -> torch.Tensor:
    """NumPy copies on this thread alone, where torch would wake a pool that competes with the decoders."""
    source = to_tensor(array)
    pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
    np.copyto(to_array(pinned), array)
    return pinned


def _map_tensors(batch: Any, method_name: str, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to the tensors in nested containers, and to other objects that have the method."""
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        mapped.update({key: _map_tensors(value, method_name, function) for key, value in batch.items()})
        return mapped
    if hasattr(batch, method_name):
        return function(batch)
    if not isinstance(batch, list | tuple) or _SCALAR_TYPES.issuperset(map(type, batch)):
        return batch
    items = [_map_tensors(item, method_name, function) for item in batch]
    return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)

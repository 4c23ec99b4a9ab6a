"""Audio as tensors of samples."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, override

from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.loaders.decode.decoder import Decoder
lazy from shardmill.media.audio import decode_audio


@dataclass(frozen=True)
class DecodeAudio(Decoder):
    """Decodes a recording, or the sound of a video, into float32 samples.

    Args:
        sample_rate: The rate to resample to. It is required, since a tensor does not record its rate.
        mono: Mix the channels, for a shape of `[samples]`. Otherwise the shape is `[channels, samples]`.

    Raises:
        UsageError: `sample_rate` is not a positive integer.
        MissingExtraError: The `audio` extra is not installed.
    """

    sample_rate: int
    mono: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.sample_rate, int) or self.sample_rate < 1:
            raise UsageError(f"sample_rate is {self.sample_rate!r}. Pass a positive integer, such as 16000.")
        import_module("shardmill.media.audio")  # Reports a missing extra now.

    @property
    @override
    def pad_axis(self) -> int:
        return -1

    @override
    def decode(self, data: bytes, seed: int) -> NDArray[Any]:
        return decode_audio(data, self.sample_rate, self.mono)

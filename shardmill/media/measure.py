"""Select the function that validates and measures a media file by decoding it."""

from collections.abc import Callable

from shardmill.media.files import Measurements, MediaType
lazy from shardmill.media.audio import measure_audio
lazy from shardmill.media.images import measure_image
lazy from shardmill.media.video import Video

MEASUREMENT_NAMES: dict[MediaType, tuple[str, ...]] = {
    "image": ("width", "height"),
    "audio": ("duration", "sample_rate", "channels"),
    "video": ("duration", "frames", "fps", "width", "height"),
}


def get_measure_function(media_type: MediaType) -> Callable[[bytes], Measurements]:
    """Select a measuring function. The optional dependencies of the other media types are not imported.

    Args:
        media_type: The type of the files.

    Returns:
        A function that returns a file's `MEASUREMENT_NAMES[media_type]`, and raises if it does not decode.
    """
    if media_type == "image":
        return measure_image
    if media_type == "audio":
        return measure_audio
    return lambda data: Video(data).measure()

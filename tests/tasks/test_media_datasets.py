"""Media from files to decoded tensors, and datasets that have another media revision."""

import numpy as np
import pytest

from shardmill.discover.formats import IMAGE_EXTENSIONS, MEDIA_EXTENSIONS
from shardmill.errors import DatasetError
from shardmill.loaders import DecodeAudio, DecodeImage, DecodeVideo, StreamingDataset
from shardmill.tasks.config import media_revision
from tests.support.ingestion import read_rows, run_cli, run_ingestion, run_thread_cluster
from tests.support.media import (
    encode_audio,
    encode_image,
    make_exif,
    make_pixels,
    make_solid_jpeg,
    make_tone,
    make_video,
)

pytestmark = pytest.mark.integration

IMAGE_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "jfif": "JPEG", "tif": "TIFF"}
LIBSNDFILE_FORMATS = {"wav": "NIST", "sph": "NIST", "aif": "AIFF", "aifc": "AIFF", "oga": "OGG"} | {
    extension: extension.upper() for extension in ("w64", "rf64", "aiff", "au", "caf", "flac", "mp3", "ogg")
}
FFMPEG_ENCODINGS = {
    "mp2": ("mp2", "mp2"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "m4a": ("ipod", "aac"),
    "m4b": ("ipod", "alac"),
    "mka": ("matroska", "flac"),
    "weba": ("webm", "libopus"),
}
VIDEO_ENCODINGS = {"m4v": ("ipod",), "mkv": ("matroska",), "webm": ("webm", "libvpx")}


@pytest.fixture(scope="module")
def scheduler():
    with run_thread_cluster() as address:
        yield address


def make_file(extension):
    """Return a file's bytes, its rule and its decoder."""
    if extension in IMAGE_EXTENSIONS:
        return (
            encode_image(make_pixels(16, 16), IMAGE_FORMATS.get(extension, extension)),
            "image",
            DecodeImage(),
        )
    if extension in LIBSNDFILE_FORMATS:
        return make_tone(0.5, file_format=LIBSNDFILE_FORMATS[extension]), "audio", DecodeAudio(16000)
    if extension in FFMPEG_ENCODINGS:
        samples = np.sin(np.arange(8000, dtype=np.float32) / 5)[None] / 2
        return encode_audio(samples, 16000, *FFMPEG_ENCODINGS[extension]), "audio", DecodeAudio(16000)
    return make_video(2, *VIDEO_ENCODINGS.get(extension, (extension,))), "video", DecodeVideo()


def test_every_media_extension_ingests_and_decodes(tmp_path, scheduler):
    (tmp_path / "raw").mkdir()
    rules, decoders = {}, {}
    for extension in MEDIA_EXTENSIONS:
        column = "jpg" if extension == "jpeg" else extension
        data, rule, decoders[column] = make_file(extension)
        rules[column] = {rule: True}
        (tmp_path / f"raw/{extension}.{extension}").write_bytes(data)
    run_ingestion(tmp_path / "raw", to=tmp_path / "dataset", columns=rules, scheduler=scheduler)
    rows = list(StreamingDataset(tmp_path / "dataset", decode=decoders))
    assert len(rows) == len(MEDIA_EXTENSIONS)
    for row in rows:
        [tensor] = [row[column] for column in decoders if row[column] is not None]
        assert tensor.float().std() > 0.1, row["__key__"]


@pytest.mark.parametrize(
    "settings", [{"resize": {"jpg": 8}}, {"columns": {"jpg": {"image": True, "store": "width"}}}]
)
def test_dataset_of_another_media_revision_requires_a_rebuild(tmp_path, scheduler, monkeypatch, settings):
    source, dataset = tmp_path / "raw", tmp_path / "dataset"
    source.mkdir()
    (source / "a.jpg").write_bytes(encode_image(make_pixels(30, 20), "JPEG", exif=make_exif(6)))
    with monkeypatch.context() as patch:
        patch.setattr(media_revision, "MEDIA_REVISION", None)
        run_ingestion(source, to=dataset, scheduler=scheduler, **settings)
    (source / "b.jpg").write_bytes(make_solid_jpeg())
    with pytest.raises(DatasetError, match=r"Another release .* --rebuild"):
        run_ingestion(source, to=dataset, scheduler=scheduler, **settings)
    [chunk] = (dataset / "chunks").iterdir()
    chunk.unlink()
    repair = run_cli("verify", dataset, "--repair")
    assert repair.returncode != 0
    assert "Another release" in repair.stderr
    run_ingestion(source, to=dataset, scheduler=scheduler, rebuild=True, **settings)
    assert len(read_rows(dataset)) == 2

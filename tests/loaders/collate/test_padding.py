"""`Pad` and `pad_last`."""

import copy
from functools import partial

import numpy as np
import pyarrow.compute as pc
import pytest

from shardmill.errors import ShardmillError, UsageError
from shardmill.loaders import Budget, DecodeAudio, DecodeImage, Pad, StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.loading import flatten, make_rank_loaders
from tests.support.media import make_solid_jpeg, make_tone

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("row_count", "world_size", "batch_size"), [(47, 2, 16), (33, 2, 16), (32, 2, 16), (2, 3, 1), (90, 4, 1)]
)
@pytest.mark.parametrize("options", [{}, {"batch_transform": copy.copy, "num_workers": 1}])
def test_pad_last_fills_every_batch_and_marks_each_row_valid_once(
    mixture_urls, row_count, world_size, batch_size, options
):
    make_dataset = partial(StreamingDataset, mixture_urls[0], version=1, filter=pc.field("id") < row_count)
    loaders = make_rank_loaders(make_dataset, world_size, batch_size, pad_last=True, **options)
    batches = flatten(loaders)
    assert [len(batch["id"]) for batch in batches] == [batch_size] * world_size * len(loaders[0])
    assert sorted(flatten(batch["id"][batch["__valid__"]].tolist() for batch in batches)) == list(
        range(row_count)
    )


def test_pad_produces_one_tensor_and_a_mask(tmp_path):
    url = publish_tables(
        tmp_path,
        {"tokens": [[1, 2, 3], None, [4], [5, 6]], "frames": [[[0.5, 1.0]] * n for n in (1, 2, 0, 1)]},
    )
    first_batch, second_batch = StreamingDataLoader(
        StreamingDataset(url, pad=[Pad("tokens", value=-1), Pad("frames")]), 2
    )
    assert first_batch["tokens"].tolist() == [[1, 2, 3], [-1, -1, -1]]
    assert (second_batch["tokens"].tolist(), second_batch["tokens_mask"].tolist()) == (
        [[4, -1], [5, 6]],
        [[True, False], [True, True]],
    )
    assert (first_batch["frames"].shape, first_batch["frames_mask"].tolist()) == (
        (2, 2, 2),
        [[True, False], [True, True]],
    )

    assert StreamingDataset(url, pad=Pad("tokens", 2, truncate=True))[0]["tokens"].tolist() == [1, 2]
    with pytest.raises(UsageError, match="a row of 3 items, but is padded to 2"):
        list(StreamingDataLoader(StreamingDataset(url, pad=Pad("tokens", 2)), 2))


def test_mask_name_that_collides_with_a_column_raises(tmp_path):
    with pytest.raises(UsageError, match='adds "t_mask", which is a column too'):
        StreamingDataset(publish_tables(tmp_path, {"t": [[1], [2, 3]], "t_mask": [1, 2]}), pad=Pad("t"))


def test_image_lists_are_padded_to_one_tensor(tmp_path):
    url = publish_tables(
        tmp_path, {"pages": [[make_solid_jpeg(40), make_solid_jpeg(50)], [], [make_solid_jpeg(60)]]}
    )
    [batch] = StreamingDataLoader(
        StreamingDataset(url, decode={"pages": DecodeImage(4)}, pad=Pad("pages")), 3
    )
    assert batch["pages"][:, :, 0, 0, 0].tolist() == [[40, 50], [0, 0], [60, 0]]
    assert batch["pages_mask"].sum(1).tolist() == [2, 0, 1]


@pytest.mark.parametrize("mono", [True, False])
def test_audio_is_padded_under_a_duration_budget(tmp_path, mono):
    durations = np.random.default_rng(0).integers(5, 60, 300) / 100
    clips = [make_tone(duration, 8000, pitches=(440, 300)) for duration in durations]
    url = publish_tables(tmp_path, {"wav": clips, "duration": durations})
    dataset = StreamingDataset(url, decode={"wav": DecodeAudio(4000, mono)}, pad=Pad("wav"), shuffle=True)
    batches = list(StreamingDataLoader(dataset, budget=Budget("duration", 3)))
    for batch in batches:
        assert batch["wav"].shape[1:-1] == (() if mono else (2,))
        assert batch["wav_mask"].sum(1).tolist() == (batch["duration"] * 4000).round().tolist()
        assert len(batch["wav"]) * batch["wav"].shape[-1] <= 3 * 4000
        assert not batch["wav"].movedim(-1, 1)[~batch["wav_mask"]].any()
    assert sum(len(batch["wav"]) for batch in batches) == 300
    min_fill_ratio = 0.9  # Batches group similar durations. Random batches would be about 60% full.
    assert durations.sum() * 4000 / sum(batch["wav_mask"].numel() for batch in batches) > min_fill_ratio
    with pytest.raises(ShardmillError, match="store: duration"):
        StreamingDataLoader(dataset, budget=Budget("wav", 3))

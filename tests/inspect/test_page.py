"""`shardmill report`."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardmill.format.version import Version
from shardmill.inspect import sample
from tests.inspect.sample_data import publish_all_types, run_command
from tests.support.datasets import publish_tables
from tests.support.media import make_tone, make_video

pytestmark = pytest.mark.integration


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_page_is_self_contained_and_escapes_html(dataset_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_command("report", publish_all_types(dataset_url))
    html = (tmp_path / "dataset-report.html").read_text("utf-8")
    page = ParsedPage(html)
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert "<script>x</script>" in page.text
    assert "url(" not in html
    assert len(html) < 40_000
    (data_url,) = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert Image.open(io.BytesIO(base64.b64decode(data_url.partition("base64,")[2]))).size == (192, 96)


def test_growth_chart_has_a_bar_for_each_version(tmp_path):
    for row_count in (1, 2, 3):
        publish_tables(tmp_path, {"id": range(row_count)})
    run_command("report", tmp_path, "-o", tmp_path / "page.html")
    page = ParsedPage((tmp_path / "page.html").read_text())
    titles = [attributes.get("title", "") for _, attributes in page.tags]
    assert [title.split()[-1] for title in titles if title.startswith("version")] == ["1", "3", "6"]
    assert "Cannot write" in run_command("report", tmp_path, "-o", tmp_path / "no" / "page.html", status=1)


def test_sample_is_bounded_and_includes_the_first_and_last_blocks(tmp_path, monkeypatch):
    version = Version.open(publish_tables(tmp_path, {"id": range(10_000)}, block_bytes=1600))
    blocks = sample.sample_blocks(version)
    assert (len(blocks), blocks[0]["id"][0].as_py(), blocks[-1]["id"][-1].as_py()) == (48, 0, 9999)
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 5000)
    assert len(sample.sample_blocks(version)) == 3


def test_uniform_integers_give_equal_bars():
    (histogram,) = sample.iter_histograms([pa.record_batch({"x": np.arange(9000) % 90})])
    assert {count for _, count in histogram.bars} == {300}


STRATEGIES_BY_TYPE = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(0, 20) | st.integers(0, 2**64 - 1),
    pa.int8(): st.integers(-128, 127),
    pa.float64(): st.floats(allow_nan=False, allow_infinity=False),
}


@given(st.data())
def test_every_number_is_counted_in_one_bar(data):
    for data_type, strategy in STRATEGIES_BY_TYPE.items():
        values = data.draw(st.lists(strategy, min_size=12, max_size=20))
        (histogram,) = sample.iter_histograms([pa.record_batch({"x": pa.array([None, *values], data_type)})])
        assert sum(count for _, count in histogram.bars) == len(values)


def test_page_embeds_audio_and_video_frames(tmp_path):
    publish_tables(
        tmp_path,
        {"flac": [make_tone(20, 8000, "FLAC")], "mp4": [make_video(8)], "broken": [make_video(8)[:99]]},
    )
    run_command("report", tmp_path, "-o", tmp_path / "page.html")
    page = ParsedPage((tmp_path / "page.html").read_text())
    tags = [(tag, attributes) for tag, attributes in page.tags if "src" in attributes]
    assert [tag for tag, _ in tags] == ["audio", *["img"] * 4]
    clip = base64.b64decode(tags[0][1]["src"].partition("base64,")[2])
    assert soundfile.info(io.BytesIO(clip)).duration == 15

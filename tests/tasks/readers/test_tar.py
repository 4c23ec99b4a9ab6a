"""The WebDataset tar reader."""

import gzip
import io
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import BadShardError
from shardmill.sizes import MiB
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.stream import ByteStream
from shardmill.tasks.readers.tar.members import read_members
from tests.support.effort import get_repeat_count
from tests.support.ingestion import read_rows
from tests.support.shards import encode_tar, write_bytes, write_tar
from tests.tasks.readers.helpers import is_equivalent, read_shards
from tests.tasks.readers.strategies import json_values

VALID_MEMBERS = {"a.jpg": b"A", "a.cls": "1", "b.jpg": b"B", "b.cls": "2\n"}
ROWS = [{"__key__": "a", "jpg": b"A", "cls": 1}, {"__key__": "b", "jpg": b"B", "cls": 2}]


def make_header(name, type_flag, target=""):
    header = tarfile.TarInfo(name)
    header.type = type_flag
    header.linkname = target
    return header


@pytest.fixture
def write_and_read(tmp_path):
    return lambda members, **options: read_shards(write_tar(tmp_path / "a.tar", members), **options)


def test_key_ends_at_the_first_dot_of_the_base_name(write_and_read):
    assert write_and_read({"some/path/22.0/1.1.png": b"x"}).rows == [
        {"__key__": "some/path/22.0/1", "1.png": b"x"}
    ]


def test_fields_are_decoded_by_their_last_extension(write_and_read):
    fields = {"png": b"\xff", "seg.png": b"", "en.txt": "\u00e9\n", "json": {"n": [1]}, "npy.gz": b"?"}
    members = {f"a.{name}": value for name, value in fields.items()} | {"a.txt.gz": gzip.compress(b"hello")}
    assert write_and_read(members).rows == [{"__key__": "a", **fields, "txt.gz": "hello"}]


@pytest.mark.parametrize(
    "names",
    [
        ["22.05.png", "22.06.png", "23.01.png"],
        ["22.01.png", "22.02.png", "23.01.png"],
        [f"{animal}.{n}.png" for animal in ("cat", "dog") for n in range(40)],
        ["cat.png", "st.bernard.png"],
        [f"{n}{part}.png" for n in range(50) for part in ("", f".v{n}")],
    ],
)
def test_dotted_keys_are_rejected_with_an_example_and_the_option(write_and_read, names):
    with pytest.raises(BadShardError, match=r"--key-split first makes .* --key-split last makes .*\(png\)"):
        write_and_read(dict.fromkeys(names, b"x"))
    rows = write_and_read(dict.fromkeys(names, b"x"), key_split="last").rows
    assert rows == [{"__key__": name.removesuffix(".png"), "png": b"x"} for name in names]


@pytest.mark.parametrize(
    "names",
    [
        ["a.png", "b.png", "b.seg.png", "c.png", "c.depth.png"],
        ["a.left.png", "a.right.png", "b.left.png"],
        ["a.0.png", "a.1.png", "a.mp4", "b.0.png", "b.mp4"],
    ],
)
def test_missing_optional_fields_are_null(write_and_read, monkeypatch, names):
    monkeypatch.setattr(limits, "BATCH_BYTES", 1)
    rows = write_and_read(dict.fromkeys(names, b"x")).rows
    assert [f"{row['__key__']}.{field}" for row in rows for field in row if row[field] == b"x"] == names
    assert any(None in row.values() for row in rows)


def test_archiver_metadata_is_ignored(write_and_read):
    members = [
        make_header("./", tarfile.DIRTYPE),
        ("./._a.JPG", b"fork"),
        ("./a.JPG", b"A"),
        ("./.DS_Store", b"?"),
        make_header("./old.d", tarfile.DIRTYPE),
        ("./old.d/.DS_Store", b"?"),
        ("./a.cls", "1"),
        ("__MACOSX/b.jpg", b"fork"),
        ("LICENSE", "text"),
        ("./b.jpg", b"B"),
        ("./b.cls", b"\xef\xbb\xbf2\r\n"),
    ]
    assert write_and_read(members).rows == ROWS


@pytest.mark.parametrize("name", ["a.tar", "a.tar.zst"])
def test_hard_link_has_the_content_of_its_target(tmp_path, name):
    long_stem = "d" * 120
    members = [
        (f"./{long_stem}.jpg", b"A"),
        make_header("b.jpg", tarfile.LNKTYPE, f"./{long_stem}.jpg"),
        ("c.jpg", b"C"),
        make_header("d.jpg", tarfile.LNKTYPE, "c.jpg"),
        make_header("e.jpg", tarfile.LNKTYPE, "b.jpg"),
    ]
    rows = read_shards(write_tar(tmp_path / name, members, tarfile.GNU_FORMAT)).rows
    assert [row["jpg"] for row in rows] == [b"A", b"A", b"C", b"C", b"A"]


def test_shard_of_only_extensionless_files_is_rejected(write_and_read):
    with pytest.raises(BadShardError, match="'0001' and its other files have no extension"):
        write_and_read({"0001": b"x", "0002": b"y"})


def test_non_adjacent_members_are_rejected_with_advice(write_and_read):
    with pytest.raises(BadShardError, match=r"'a' are not adjacent.*tar --sort=name"):
        write_and_read(dict(sorted(VALID_MEMBERS.items(), key=lambda member: member[0][2:])))


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        (("x.JPG", b"again"), "repeated member"),
        (("x.__key__", b"y"), "repeated member"),
        (("x.cls", "cat"), "cls is no integer"),
        (("x.cls", "1_0"), "cls is no integer"),
        (("x.txt", b"caf\xe9"), "not UTF-8"),
        (("x.caf\udce9", b""), "not UTF-8"),
        (("x.json", b"{"), "invalid JSON"),
        (("x.txt.gz", gzip.compress(b"hello")[:-3]), "damaged gzip"),
        (make_header("x.png", tarfile.SYMTYPE, "/elsewhere"), "symbolic link"),
        (make_header("x.png", tarfile.LNKTYPE, "b.jpg"), "broken hard link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_sample_is_rejected_and_quarantined_as_a_tar(write_and_read, member, reason):
    valid_members = list(VALID_MEMBERS.items())
    result = write_and_read([*valid_members[:2], ("x.jpg", b"X"), member, *valid_members[2:]])
    assert (result.rows, result.positions, result.reject_reasons) == (ROWS, [1, 3], [(2, reason)])
    with tarfile.open(fileobj=io.BytesIO(result.rejects[0].raw)) as archive:
        assert len(archive.getnames()) == 2
        assert archive.extractfile(archive.getmembers()[0]).read() == b"X"


def test_concatenated_archives_may_repeat_keys(tmp_path):
    data = encode_tar(VALID_MEMBERS) + encode_tar({"b.jpg": b"B", "b.cls": "2"}) + encode_tar(VALID_MEMBERS)
    assert read_shards(write_bytes(tmp_path / "a.tar", data)).rows == [*ROWS, ROWS[1], *ROWS]


def test_same_key_in_two_shards_is_two_samples(tmp_path):
    assert (
        read_shards(*(write_tar(tmp_path / name, VALID_MEMBERS) for name in ("a.tar", "b.tgz"))).rows
        == ROWS * 2
    )


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[:2048], "truncated.*after 'a.cls'"),
        (lambda data: data[:2100], "truncated"),
        (lambda data: data[:2048] + b"c" + data[2049:], "after 'a.cls' has a bad checksum"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "gzip data is corrupt"),
    ],
)
def test_truncated_or_corrupt_archive_is_rejected(tmp_path, corrupt, cause):
    with pytest.raises(BadShardError, match=cause):
        read_shards(write_bytes(tmp_path / "a.tar", corrupt(encode_tar(VALID_MEMBERS))))


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_oversized_member_is_rejected_from_its_header(tmp_path, tar_format):
    header = tarfile.TarInfo("a.mp4")
    header.size = 2**40
    with pytest.raises(BadShardError, match=r"'a\.mp4' is larger than the limit"):
        read_shards(write_bytes(tmp_path / "a.tar", header.tobuf(tar_format)))


def test_gzip_bomb_in_a_member_is_rejected(write_and_read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", MiB)
    with pytest.raises(BadShardError, match="limit of 1 MiB"):
        write_and_read({"a.txt.gz": gzip.compress(bytes(2**22)) * 1000})


def test_sparse_member_is_rejected(write_and_read):
    header = tarfile.TarInfo("a.bin")
    header.pax_headers = {"GNU.sparse.major": "1"}
    with pytest.raises(BadShardError, match="--sparse"):
        write_and_read([header])


directory_prefixes = st.lists(
    st.text("ab. \u00e9", min_size=1, max_size=24).map("d{}/".format), max_size=3
).map("".join)


@settings(max_examples=get_repeat_count(40, 400))
@given(
    members=st.lists(
        st.tuples(directory_prefixes, st.text("ab.=\n\u4e16", max_size=30), st.binary(max_size=600)),
        max_size=4,
    ),
    tar_format=st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    buffer_size=st.integers(1, 2000),
)
def test_members_match_the_tarfile_module(members, tar_format, buffer_size):
    data = encode_tar(
        [(f"{prefix}{'f' * 9}{name}", content) for prefix, name, content in members], tar_format
    )
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        expected = [(member.name, archive.extractfile(member).read()) for member in archive]
    stream = ByteStream(data[start : start + buffer_size] for start in range(0, len(data), buffer_size))
    assert [(member.name.decode(), bytes(member.content)) for member in read_members(stream)] == expected


OPTIONAL_FIELDS = {"cls": st.integers(), "txt": st.text(), "json": json_values, "seg.png": st.binary()}


@settings(max_examples=get_repeat_count(50, 500))
@given(
    samples=st.lists(
        st.fixed_dictionaries({"bin": st.binary()}, optional=OPTIONAL_FIELDS), min_size=1, max_size=6
    ),
    prefix=directory_prefixes,
    samples_per_shard=st.integers(1, 6),
)
def test_arbitrary_samples_round_trip_under_any_sharding(
    tmp_path_factory, samples, prefix, samples_per_shard
):
    shards = {}
    for n, sample in enumerate(samples):
        for field, value in sample.items():
            content = json.dumps(value) if field == "json" else value
            shards.setdefault(n // samples_per_shard, []).append((f"{prefix}{n}.{field}", content))
    directory = tmp_path_factory.mktemp("samples")
    result = read_shards(*(write_tar(directory / f"{n}.tar", content) for n, content in shards.items()))
    assert is_equivalent(
        result.rows, [{"__key__": f"{prefix}{n}", **sample} for n, sample in enumerate(samples)]
    )


def test_titles_with_leading_dots_are_samples_and_skipped_members_are_reported(ingest, tmp_path):
    titles = ["...and more", ".38 special", "a", "docs/.NET Core"]
    skipped_names = [".DS_Store", "._a.txt", "docs/0001"]
    path = write_tar(
        tmp_path / "a.tar", dict.fromkeys([*(f"{title}.txt" for title in titles), *skipped_names], "text")
    )
    report = ingest(path, to=tmp_path / "out")
    assert [row["__key__"] for row in read_rows(tmp_path / "out")] == titles
    assert (report.members_skipped, report.skipped_members) == (3, {str(path): skipped_names})
    assert f"3 tar members in no sample, such as: .DS_Store in {path}" in "".join(report.lines())


@pytest.mark.parametrize(
    ("names", "first_dot_count", "last_dot_count"),
    [
        (
            [
                f"s{n:02}.{field}"
                for n in range(20)
                for field in [*(f"img{k}.jpg" for k in range(1 + n % 4)), "meta.json"]
            ],
            20,
            70,
        ),
        ([f"s{n}.{field}" for n in range(40) for field in (f"{n * 7919:x}.jpg", "json")], 40, 80),
        ([f"{key}.{field}" for key in ("a00", "a01", "a01.1") for field in ("wav", "txt")], 2, 3),
    ],
    ids=["images", "hashes", "keys"],
)
def test_ambiguous_keys_report_both_options_and_either_is_accepted(
    write_and_read, names, first_dot_count, last_dot_count
):
    members = dict.fromkeys(names, "1")
    with pytest.raises(
        BadShardError,
        match=f"first makes {first_dot_count} samples, such as .* last makes {last_dot_count} samples",
    ):
        write_and_read(members)
    assert [len(write_and_read(members, key_split=key_split).rows) for key_split in ("first", "last")] == [
        first_dot_count,
        last_dot_count,
    ]


@pytest.mark.parametrize(
    "hidden_name",
    [
        ".~lock.a.txt#",
        ".#a.txt",
        ".a.jpg.Xy12Zq",
        ".0001.jpg.Xy12Zq",
        ".a b.jpg.qrstuV",
        "d/.git/objects/1.pack",
    ],
)
def test_hidden_files_are_skipped(ingest, tmp_path, hidden_name):
    path = write_tar(tmp_path / "a.tar", {"a.jpg": b"A", hidden_name: b"?", "a.cls": "1"})
    assert ingest(path, to=tmp_path / "out").skipped_members == {str(path): [hidden_name]}
    assert read_rows(tmp_path / "out") == ROWS[:1]


def test_explicit_first_dot_accepts_a_distinct_field_in_each_sample(write_and_read):
    members = {f"s{n}.{n * 7919:x}.jpg": b"x" for n in range(600)}
    assert len(write_and_read(members, key_split="first").rows) == 600

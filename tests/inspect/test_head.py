"""`shardmill head`."""

from tests.inspect.sample_data import encode_png, publish_all_types, run_command
from tests.support.datasets import publish_tables
from tests.support.shards import write_jsonl, write_parquet, write_tar


def test_head_truncates_values_and_escapes_control_characters(dataset_url):
    output = run_command("head", publish_all_types(dataset_url), "--width", 60)
    assert max(map(len, output.splitlines())) < 150
    assert all(part in output for part in ("(100,000 characters)", "(50.0 kB)", "… 768 items]", "row 4"))
    assert not any(sequence in output for sequence in ("\x1b[31m", "\u202e", "\x00"))


def test_head_reads_only_the_blocks_that_it_prints(tmp_path):
    publish_tables(tmp_path / "named.parquet", {"id": range(10)})
    first_chunks = set(tmp_path.glob("*/chunks/*"))
    publish_tables(tmp_path / "named.parquet", {"id": [99]})
    (set(tmp_path.glob("*/chunks/*")) - first_chunks).pop().unlink()
    assert run_command("head", tmp_path / "named.parquet", "-n", 10).split()[-2:] == ["id", "9"]


def test_head_prints_a_shard_as_ingestion_reads_it(tmp_path):
    write_jsonl(tmp_path / "a.jsonl.zst", [{"id": "007"}, b"{broken", {"id": "8"}])
    output = run_command("head", tmp_path / "a.jsonl.zst")
    assert output.index('"007"') < output.index("line 2") < output.index("rejected") < output.index('"8"')
    write_tar(tmp_path / "a.tar", {"0.png": encode_png(), "0.cls": "3"})
    assert "PNG" in run_command("head", tmp_path / "a.tar")
    write_parquet(tmp_path / "a.parquet", {"id": range(100)})
    assert run_command("head", tmp_path / "a.parquet", "-n", 2).count("id") == 2


def test_head_reads_a_shard_on_s3(s3, bucket):
    s3.pipe_file(f"{bucket}/a.jsonl", b'{"id": 41}\n')
    assert "41" in run_command("head", f"{bucket}/a.jsonl")


def test_head_errors_name_the_input(tmp_path):
    (tmp_path / "a.xml").write_text("a,b")
    (tmp_path / "a.parquet").write_text("<html>Not found</html>")
    assert "name ends in .jsonl" in run_command("head", tmp_path / "a.xml", status=1)
    assert "a.parquet" in run_command("head", tmp_path / "a.parquet", status=1)
    assert "b.jsonl" in run_command("head", tmp_path / "b.jsonl", status=1)
    assert "is not a shardmill dataset" in run_command("head", tmp_path, status=1)

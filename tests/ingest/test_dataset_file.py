import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

from grpo_guard.ingest.dataset_file import read_rows

LINE = '{"question": "Café: 2 \u00d7 3?"}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_suite_is_read_in_any_unicode_encoding(encoding, tmp_path):
    (tmp_path / "suite.jsonl").write_text(LINE, encoding=encoding)
    assert read_rows(tmp_path / "suite.jsonl", dict) == [{"question": "Café: 2 \u00d7 3?"}]


@pytest.mark.parametrize(
    "content", [LINE.encode("cp1252"), '{"question": "二乘三"}\n'.encode("gbk"), LINE.encode() + b'{"q": "\xc3"}\n']
)
def test_a_suite_whose_questions_could_be_garbled_is_refused(content, tmp_path):
    (tmp_path / "suite.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read_rows(tmp_path / "suite.jsonl", dict)


def test_the_first_rows_of_a_parquet_file_are_read_without_the_rest(tmp_path):
    path = tmp_path / "data.parquet"
    table = pa.table({"prompt": [f"{number:0200}" for number in range(20_000)]})
    pyarrow.parquet.write_table(table, path, compression="none", row_group_size=1000)
    tracemalloc.start()
    try:
        rows = read_rows(path, dict, most=2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [int(row["prompt"]) for row in rows] == [0, 1]
    assert peak < path.stat().st_size / 2

import gzip
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from sapper import InputError
from sapper import _reading as files
from sapper.cli import table_files
from sapper.cli.cells import typed_columns
from sapper.cli.rows import opened
from sapper.cli.source import Source

CLEAN = "amount,age,kind,ok\n1234.5,30,None,true\n-0.25,41,a b,false\n,2500,,true\n"
EXPECTED = pd.DataFrame(
    {
        "amount": [1234.5, -0.25, np.nan],
        "age": [30, 41, 2500],
        "kind": ["None", "a b", np.nan],
        "ok": [True, False, True],
    }
)


def read(path, content=None, label=None, decimal=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    with opened(Source(path, label, (), decimal)) as (sheet, _):
        return pd.DataFrame(typed_columns(sheet, decimal))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", ",\n") + ",,,,\n",
        CLEAN.replace("\n", "\n\n  \n"),
        CLEAN.replace("true", "TRUE").replace("\n,", "\nn/a,").replace("-", "\u2212"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("2500", '"2,500"'),
        "sep=;\namount;age;kind;ok\n1.234,5;30;None;true\n-0,25;41;a b;false\n;2.500;;true\n",
        "Loans, second quarter\n\nExported:,today,,\n" + CLEAN,
        "".join(f"{index},{line}\n" for index, line in zip(["", 0, 1, 2], CLEAN.splitlines())),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    pd.testing.assert_frame_equal(read(tmp_path / "rows.CSV", text), EXPECTED)


def test_every_format_gives_the_same_table(tmp_path):
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    EXPECTED.set_axis([7, 8, 9]).to_parquet(tmp_path / "rows.parquet")
    book = openpyxl.Workbook()
    book.active.append(["A cover sheet"])
    page = book.create_sheet("Loans")
    for cells in [["Title"], [], list(EXPECTED), *EXPECTED.replace({np.nan: None}).values.tolist()]:
        page.append(cells)
    book.save(tmp_path / "rows.xlsx")
    for name in ("rows.csv.gz", "rows.parquet", "rows.xlsx"):
        pd.testing.assert_frame_equal(read(tmp_path / name), EXPECTED)


def test_npz_holds_a_matrix_and_vectors_and_no_pickles(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.eye(2, dtype=np.float32), y=np.array([["u"], ["v"]]))
    table = read(tmp_path / "a.npz", label="y")
    assert table.to_dict("list") == {"x0": [1, 0], "x1": [0, 1], "y": ["u", "v"]}
    assert table["x0"].dtype == np.float32
    np.savez(tmp_path / "b.npz", X=np.array([[{}]], dtype=object))
    with pytest.raises(InputError, match="without pickles"):
        read(tmp_path / "b.npz")


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_floats_come_back_bit_for_bit_across_blocks(tmp_path, monkeypatch, separator, mark):
    monkeypatch.setattr(table_files, "_BLOCK_CELLS", 300)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        rng.normal(size=(2000, 3)) * 10.0 ** rng.integers(-300, 300, (2000, 3)), columns=[*"abc"]
    )
    frame.to_csv(tmp_path / "rows.csv", sep=separator, decimal=mark, index=False)
    assert np.array_equal(read(tmp_path / "rows.csv"), frame)


def test_a_number_that_reads_both_ways_needs_the_option(tmp_path):
    path, text = tmp_path / "rows.csv", "a;b\n7;1\n1.234;2\n"
    with pytest.raises(InputError, match=r"line 3, column 'a': '1.234' .* --decimal"):
        read(path, text)
    assert read(path, decimal=".")["a"].tolist() == [7, 1.234]
    assert read(path, decimal=",")["a"].tolist() == [7, 1234]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "a,b\n", "no rows"),
        ("a.csv", "a,a\n1,2\n", "2 columns named 'a'"),
        ("a.csv", "a,b\n1,2\n1,2,3\n1,2\n", "line 3 has 3 cells"),
        ("a.csv", "a,b\n1,2\n1,2\n1\n", "line 4 has 1 cells"),
        ("a.csv", 'a,b\n1,"x\n2,y\n', "line 2: .* quotation mark"),
        ("a.csv", "0.5,2.25,x\n1,2,y\n", "line 1 holds numbers"),
        ("a.csv", "a,b\n1,café\n".encode("cp1252"), "not UTF-8"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read as CSV in gzip"),
        ("a.parquet", CLEAN, "cannot be read as Parquet"),
        ("a.xlsx", CLEAN, "cannot be read as an Excel"),
        ("a.xls", CLEAN, "ends in one of"),
        ("a.csv", None, "no such file"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(tmp_path / name, content)


def test_each_size_limit_is_enforced(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="at most 100,000 columns"):
        read(tmp_path / "wide.csv", ",".join(f"c{j}" for j in range(100_001)))
    with pytest.raises(InputError, match="a line holds at most"):
        read(tmp_path / "long.csv", "a" * 2**24)
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="at most 4 GB"):
        read(tmp_path / "huge.csv")
    monkeypatch.setattr(table_files, "MAX_CELLS", 11)
    EXPECTED.to_parquet(tmp_path / "rows.parquet")
    for name, content in (("rows.parquet", None), ("rows.csv", CLEAN)):
        with pytest.raises(InputError, match="at most 11 cells"):
            read(tmp_path / name, content)


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is measured from /proc")
def test_files_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"0,0\n" * 2**22) * 129)
    for name in ("bomb.xlsx", "bomb.npz"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("X.npy", "0")
            archive.filelist[0].file_size = files.MAX_UNPACKED_BYTES + 1
    (tmp_path / "wide.csv.gz").write_bytes(gzip.compress(b"a," * 2**19 + b"\n") * 200)
    repeated = pa.DictionaryArray.from_arrays(np.zeros(2**16, np.int32), ["x" * 2**16])
    parquet.write_table(pa.table({"a": repeated}), tmp_path / "text.parquet", store_schema=False)
    script = """
import os; os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # the others reserve addresses that they never use
import resource, sys, openpyxl, pyarrow.parquet, sapper.cli.draft
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 2**27
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print([int(sapper.cli.main(["init", path])) for path in sys.argv[1:]])
"""
    done = subprocess.run(
        [sys.executable, "-c", script, *tmp_path.iterdir()], capture_output=True, timeout=60
    )
    assert done.stdout.strip() == b"[2, 2, 2, 2, 2]"
    assert done.stderr.count(b"unpack to at most 2 GB") == 4
    assert b"at most 100,000 columns" in done.stderr


def test_what_is_stored_once_counts_each_time_that_it_is_used(tmp_path, monkeypatch):
    frame = pd.DataFrame({"a": ["x" * 30_000] * 10, "b": [[0] * 50] * 10})
    frame[["a"]].to_excel(tmp_path / "rows.xlsx", index=False)
    frame.to_parquet(
        tmp_path / "rows.parquet", use_dictionary=False, column_encoding={"a": "DELTA_BYTE_ARRAY"}
    )
    assert read(tmp_path / "rows.parquet")["a"].equals(read(tmp_path / "rows.xlsx")["a"])
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 200_000)
    for name in ("rows.xlsx", "rows.parquet"):
        with pytest.raises(InputError, match="unpack to at most"):
            read(tmp_path / name)
    monkeypatch.setattr(table_files, "MAX_CELLS", 500)
    with pytest.raises(InputError, match="at most 500 cells"):
        read(tmp_path / "rows.parquet")

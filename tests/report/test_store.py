import csv
import datetime as dt
import errno
import json
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from audits import EDGE_CASES, audited
from scipy import sparse

import sapper
from sapper import AuditResult, InputError, _reading
from sapper.report import spreadsheet, witnesses

VERSION_1 = Path(__file__).parent / "version_1"
NUMBERS = np.array([[0.1, 1 / 3, 0], [-1, 0, 2], [2.5, np.nan, 0]])


def mixed():
    def edit(points):
        points[:, 0], points[:, 1], points[:, 2] = 0, 0, 1
        return points

    columns = {"amount": [0.1, -1, 2.5], "kind": ["=1+1", "<0", "é"], "grade": pd.Categorical([3, 5, 3])}
    return audited(pd.DataFrame(columns, index=["a", "b", "c"]), edit, bounds={"amount": (-1, None)})


def wide():
    return audited(sparse.hstack([NUMBERS, sparse.csr_array((3, 2000))], format="csr"))


def assert_same_rows(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, pd.DataFrame):
        pd.testing.assert_frame_equal(found, wanted, check_exact=True, check_freq=False)
        assert repr(found.astype(object).to_numpy().tolist()) == repr(
            wanted.astype(object).to_numpy().tolist()
        )
    elif sparse.issparse(wanted):
        np.testing.assert_array_equal(found.toarray(), wanted.toarray(), strict=True)
    else:
        np.testing.assert_array_equal(found, wanted, strict=True)


def read_csv(folder):
    with (folder / "evasions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("make", [mixed, wide, *EDGE_CASES.values()], ids=["mixed", "wide", *EDGE_CASES])
def test_a_saved_audit_loads_whole(make, tmp_path):
    result = make()
    loaded = AuditResult.load(result.save(tmp_path))
    json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame(), check_exact=True)
    for rows in (None, [2], []):
        pd.testing.assert_frame_equal(loaded.changes(rows), result.changes(rows), check_exact=True)
    assert_same_rows(loaded.adversarial, result.adversarial)
    assert loaded.threat.to_dict() == result.threat.to_dict()
    assert (loaded.summary(), loaded.plan, loaded.time_limit) == (result.summary(), result.plan, 1)


def awkward_frame():
    days = pd.date_range("2020-01-01", periods=3, tz="Europe/Paris")
    columns = {
        "float32": np.float32([0.1, np.nan, 3e38]),
        "big": np.array([2**63 - 1, 0, -(2**53) - 1]),
        "nullable": pd.array([1, None, 3], "Int8"),
        "flags": pd.array([True, None, False], "boolean"),
        "text": pd.array(["a", None, ""], "string"),
        "default text": ["a", None, "nan"],
        "objects": pd.Series(["a", "b", "a"], dtype=object),
        "two gaps": pd.Series([None, np.nan, "nan"], dtype=object),
        "types": pd.Series([1, "1", True], dtype=object),
        "others": pd.Series([Decimal("1.10"), dt.date(2020, 1, 2), (1, b"x")], dtype=object),
        "unused": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
        "coded": pd.Categorical([7, None, 2], [7, 2, 9]),
        "bins": pd.cut([1, 5, 9], [0, 2, 10]),
        "days": days,
        "seconds": np.array([1, 2, 3], "datetime64[s]"),
        "sparse": pd.arrays.SparseArray([0.0, 1.5, 0.0], fill_value=0.0),
        1: [1, 2, 3],
        "1": [True, False, True],
    }
    return pd.DataFrame(columns).set_axis(pd.MultiIndex.from_arrays([days, [1, "x", 1]], names=["day", 0]))


@pytest.mark.parametrize(
    "rows",
    [
        awkward_frame(),
        pd.DataFrame(NUMBERS, index=pd.CategoricalIndex(list("aba"))),
        pd.DataFrame(NUMBERS, columns=pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)])).iloc[::-1],
        NUMBERS.astype(np.float32),
        np.array([[1, "a", 0.5], [2, None, 1.5]], dtype=object),
        sparse.csc_matrix(NUMBERS),
        sparse.lil_array(NUMBERS.astype(np.float32)),
    ],
)
def test_witnesses_keep_their_container_columns_and_types(rows, tmp_path):
    layout = json.loads(json.dumps(witnesses.write(rows, tmp_path), allow_nan=False))
    assert_same_rows(witnesses.read(layout, tmp_path), rows)


def test_other_tools_read_the_witnesses(tmp_path):
    stored = pd.read_parquet(mixed().save(tmp_path) / "witnesses.parquet")
    assert stored.to_dict("list") == {"amount": [0, -1, 0], "kind": ["<0"] * 3, "grade": [5, 5, 5]}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_csv_floats_are_exact(dtype, tmp_path):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(40, 3)) * 10.0 ** rng.integers(-30, 30, (40, 3))).astype(dtype)
    result = audited(pd.DataFrame(X, columns=["a", "cost", "@b"]))
    header, *lines = read_csv(result.save(tmp_path))
    rows = np.flatnonzero(X[:, 0] > 0)
    assert header == ["row", "cost'", "a", "cost", "'@b"]
    assert [list(map(float, line)) for line in lines] == np.c_[
        rows, X[rows, 0], 0 * rows, X[rows, 1:]
    ].tolist()


def test_csv_neutralises_formulas_and_nothing_else(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\uff1d1"]
    ordinary = ["<0", "-5", "-1.5e3", "-", "0<=X<200", ">=7", "a=b", 'x,"y"\nz', "München"]
    X = pd.DataFrame({"a": 1.0, "text": formulas + ordinary})
    lines = read_csv(audited(X).save(tmp_path))[1:]
    assert [line[3] for line in lines] == ["'" + text for text in formulas] + ordinary


def test_csv_of_wide_rows_lists_changed_cells(tmp_path):
    assert read_csv(wide().save(tmp_path)) == [
        ["row", "cost", "feature", "before", "after"],
        ["0", "0.1", "0", "0.1", "0"],
        ["2", "2.5", "0", "2.5", "0"],
    ]


def test_a_second_save_replaces_the_first_whole_or_not_at_all(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "full")

    before = {path.name: path.read_bytes() for path in mixed().save(tmp_path).iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(spreadsheet, "write", full_disk)
        with pytest.raises(InputError, match="No space left"):
            wide().save(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    names = {path.name for path in wide().save(tmp_path).iterdir()}
    assert names == {"report.html", "result.json", "evasions.csv", "changes.parquet", "witnesses.npz"}


def test_version_1_keeps_opening(tmp_path):
    result = AuditResult.load(VERSION_1)
    assert result.status.tolist() == ["evaded", "skipped", "evaded"]
    np.testing.assert_array_equal(result.upper, [2.1, np.nan, 4.5])
    assert result.threat.bounds == {"amount": (-1, np.inf)}
    assert result.adversarial.loc["c"].tolist() == [0, "<0", 5]
    assert result.changes([2])[["before", "after"]].to_numpy().tolist() == [[2.5, 0], ["é", "<0"], [3, 5]]
    assert "both rows" in result.to_html(tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (
            "result.json",
            lambda old: old.replace(b'"version": 1', b'"version": 3'),
            "formats up to 2, not 3; upgrade",
        ),
        ("result.json", lambda old: old[:200], "cannot be read"),
        ("result.json", lambda old: b"[]", "not a saved audit"),
        (
            "result.json",
            lambda old: old.replace(b'"skipped", "evaded"]', b'"evaded", "evaded"]'),
            "one audit",
        ),
        ("witnesses.parquet", lambda old: old[:-9], "cannot be read"),
    ],
)
def test_newer_and_damaged_files_are_refused(name, edit, message, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    (folder / name).write_bytes(edit((folder / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        AuditResult.load(folder)


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("witnesses.parquet", np.zeros(10**6)),
        ("witnesses.parquet", ["a" * 1000] * 10**4),
        ("changes.parquet", np.zeros(10**6)),
    ],
)
def test_parquet_files_that_unpack_past_the_limit_are_refused(name, column, tmp_path, monkeypatch):
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    monkeypatch.setattr(_reading, "MAX_UNPACKED_BYTES", 200_000)
    AuditResult.load(folder)
    stored = pd.read_parquet(folder / name)
    stored.iloc[[0] * len(column)].assign(cost=column).to_parquet(folder / name, index=False)
    with pytest.raises(InputError, match="may unpack to at most"):
        AuditResult.load(folder)


def test_only_what_an_npz_file_gains_by_unpacking_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(_reading, "MAX_UNPACKED_BYTES", 200_000)
    layout = witnesses.write(np.zeros((10**4, 10)), tmp_path)
    np.savez_compressed(tmp_path / witnesses.NPZ, adversarial=witnesses.read(layout, tmp_path))
    with pytest.raises(InputError, match="may unpack to at most"):
        witnesses.read(layout, tmp_path)


@pytest.mark.parametrize("kind", [np.asarray, pd.DataFrame, sparse.csr_array])
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_large_witnesses_that_were_saved_load_again(kind, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(_reading, "MAX_UNPACKED_BYTES", 1000)
    monkeypatch.setattr(_reading, "MAX_FILE_BYTES", 1000)
    rows = kind(np.random.default_rng(0).integers(2, size=(10**5, 2)).astype(dtype))
    assert witnesses.read(witnesses.write(rows, tmp_path), tmp_path).shape == rows.shape


@pytest.mark.parametrize(
    "rows",
    [pd.DataFrame(np.zeros((10**5, 3))), np.array(["a" * 100, *"bcdefghijk" * 10])],
    ids=["zeros", "texts"],
)
def test_witnesses_that_pack_very_well_load_again(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(_reading, "MAX_UNPACKED_BYTES", 1000)
    assert np.array_equal(witnesses.read(witnesses.write(rows, tmp_path), tmp_path, len(rows)), rows)


def test_a_document_cannot_ask_for_huge_cells(tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "copy") / "result.json"
    document = json.loads(path.read_text())
    document["dtypes"]["status"] = "<U500000000"
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="may unpack to at most"):
        AuditResult.load(path.parent)


def test_a_folder_without_an_audit_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"holds the result\.json"):
        AuditResult.load(tmp_path)


def test_changes_that_are_all_text_load_back(tmp_path):
    X = pd.DataFrame({"proto": ["tcp", "udp"]})
    result = sapper.audit(lambda rows: (rows["proto"] == "tcp").to_numpy(), X)
    pd.testing.assert_frame_equal(sapper.AuditResult.load(result.save(tmp_path)).changes(), result.changes())
    assert result.changes()["after"].tolist() == ["udp", "tcp"]

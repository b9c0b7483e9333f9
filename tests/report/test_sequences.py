import csv

import numpy as np
import pandas as pd
import pytest

import sapper
from sapper import AuditResult
from sapper.report.diff import word_diff

TEXTS = ["=free <script>alert(1)</script> win\x1b[0m", "see you at home", "win \ud800 now\nplease"]
THREAT = sapper.Threat(insert=False, delete=["win"], synonyms={"free": ["<b>gratis</b>"]}, source=["spam"])


def blocklist(texts):
    return ["spam" if "free" in text or "win" in text else "ham" for text in texts]


def series(texts):
    return pd.Series(texts, index=["a", "b", "c"], name="body", dtype=object)


def test_a_diff_holds_both_texts():
    result = sapper.audit(blocklist, ["Go free, win a win"], None, THREAT.replace(synonyms={"free": ["on"]}))
    assert word_diff(result.adversarial[0], result.changes()) == [
        ("same", "Go "),
        ("removed", "free"),
        ("added", "on"),
        ("same", ", "),
        ("removed", "win"),
        ("same", "a"),
        ("removed", "win"),
    ]


def test_the_page_shows_an_inert_diff_and_the_words(tmp_path):
    page = sapper.audit(blocklist, TEXTS, None, THREAT).to_html(tmp_path / "r.html").read_text()
    assert "<del>free</del><ins>&lt;b&gt;gratis&lt;/b&gt;</ins>" in page
    assert "Which words the evasions use" in page
    assert not any(raw in page for raw in ("<script", "\x1b"))


@pytest.mark.parametrize("container", [list, tuple, np.array, series])
@pytest.mark.parametrize("budget", [None, 0])
def test_a_text_audit_is_saved_exactly(tmp_path, container, budget):
    result = sapper.audit(blocklist, container(TEXTS), None, THREAT.replace(budget=budget))
    again = AuditResult.load(result.save(tmp_path))
    assert repr(again.adversarial) == repr(result.adversarial)
    pd.testing.assert_frame_equal(again.changes(), result.changes())
    pd.testing.assert_frame_equal(again.to_frame(), result.to_frame())
    assert again.to_html(tmp_path / "again.html").read_bytes() == (tmp_path / "report.html").read_bytes()


def test_the_spreadsheet_holds_inert_witnesses(tmp_path):
    result = sapper.audit(blocklist, TEXTS, None, THREAT)
    with (result.save(tmp_path) / "evasions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [
        ["row", "cost", "text"],
        ["0", "2", "'" + result.adversarial[0]],
        ["2", "1", "\\ud800 now\nplease"],
    ]


@pytest.mark.parametrize(
    ("item", "kept"), [(b"\x00\xff", True), (bytearray(b"a"), True), ("é", True), ([1], False)]
)
def test_objects_are_saved_if_they_are_text_or_bytes(tmp_path, item, kept):
    def double(value, rng):
        return value + value

    def by_length(values):
        return ["long" if len(value) > 3 * len(item) else "short" for value in values]

    result = sapper.audit(by_length, [item], None, sapper.Threat(mutations=[double], target=["long"]))
    again = AuditResult.load(result.save(tmp_path))
    assert repr(again.adversarial) == repr([item * 4 if kept else None])
    assert any("leaves out 1 object" in note for note in again.notes) != kept
    pd.testing.assert_frame_equal(again.changes(), result.changes())
    assert '"double, double"' in (tmp_path / "evasions.csv").read_text()
    assert "<li>double</li><li>double</li>" in (tmp_path / "report.html").read_text()

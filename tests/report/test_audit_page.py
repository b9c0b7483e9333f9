import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from audits import EDGE_CASES, Scripted, audited, bracketed

import sapper
from sapper.report import evasions
from sapper.report.audit_page import page
from sapper.report.threat_words import describe

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '"></td></pre></title><img src=x><script>document.title="ran"</script>{{7*7}}_'


def visible(markup):
    return " ".join(html.unescape(re.sub(r"(?s)<(style|svg).*?</\1>|<[^>]*>", " ", markup)).split())


def hostile():
    def edit(points):
        points[:, :2] = 0
        return points

    X = pd.DataFrame(
        {MARKUP + "n": [1.0, 2.0], "c": [MARKUP + "a", MARKUP + "b"], "w" * 300: 0}, [MARKUP] * 2
    )
    threat = sapper.Threat(target=[MARKUP + "h"], immutable=["w" * 300], weights={MARKUP + "n": 2})
    result = sapper.audit(
        lambda rows: np.where(rows.iloc[:, 0] > 0, MARKUP + "s", MARKUP + "h"),
        X,
        threat=threat,
        methods=[Scripted(edit)],
    )
    return replace(result, model=MARKUP, notes=[MARKUP])


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_read_cleanly(case):
    result = EDGE_CASES[case]()
    text = visible(page(result)).replace("-inf, inf", "")
    assert result.verdict() in text
    assert result.verdict() in visible(result._repr_html_())
    assert not re.search(r"\b(nan|inf)\b", text)
    assert ("Before and after" in text) == bool(result.counts["evaded"])


def test_a_regression_example_gives_the_true_value():
    assert "Row 1 4 → 0 Cost 2, and a cheaper one may exist. The true value is 4" in visible(
        page(EDGE_CASES["regression"]())
    )


def test_unknown_rows_are_explained():
    text = visible(page(bracketed([0, 1, 0, 2], [np.inf, 3, np.inf, 2])))
    assert "The time limit was reached. Raise time_limit. Rows 0, 1 and 2 2 1" in text


def test_feature_use_and_examples():
    def edit(points):
        points[:, 0], points[:2, 1], points[3, 2] = 0, points[:2, 1] + 1e-6, 0
        return points

    result = audited(pd.DataFrame({"a": [4.0, 3, 2, 1], "b": 1000.0, "c": list("xyyy")}), edit)
    uses = [
        (u.name, u.share, u.direction, u.typical) for u in evasions.feature_uses(result, result.changes())
    ]
    assert uses == [
        ("a", 1, "lowered", "by 2"),
        ("b", 0.5, "raised", "by 1e-6"),
        ("c", 0.25, "swapped", "to “x”"),
    ]
    shown = evasions.examples(result)
    assert [example.row for example in shown["Cheapest"]] == [2, 3]
    assert shown["Typical"][0].cells == [("a", "3", "0", "-3"), ("b", "1,000", "1,000.000001", "+1e-6")]


def test_the_report_stays_small():
    X = np.random.default_rng(0).uniform(1, 2, (4000, 300))
    report = page(audited(X, np.zeros_like, bounds=([0] * 300, list(range(2, 302))), step=[0] * 300))
    assert len(report) < 200_000
    assert "of the 4,000 evasions" in report
    assert len(visible(re.sub(r"(?s)<pre>.*</pre>", "", report))) < 6000


def test_the_threat_in_words():
    words = describe(
        sapper.Threat(
            bounds={"a": (0, None), "b": (0, np.inf), "c": (None, 5)},
            weights={"a": (1, 2), "b": "std"},
            immutable=list(range(500)),
            categorical={"p": ["tcp", "udp"]},
            source=["spam"],
            target=["ham"],
            access="scores",
        )
    )
    assert words["Goal"] == ["Get a row labelled “spam” taken for “ham”."]
    assert words["Limits"] == ["a and b: 0 or more", "c: 5 or less"]
    assert words["Prices"][0] == "a: 1 down, 2 up"
    assert words["Cannot change"][0].endswith("column 6 and 493 more")
    assert words["Categories"] == ["p: “tcp” or “udp”"]


def test_the_notebook_view_escapes_users_text():
    view = hostile()._repr_html_()
    assert "<img" not in view
    assert MARKUP in html.unescape(view)


# The report allows no script, so a page beside it frames it at two widths and looks inside.
PROBE = """<iframe src="report.html" width="1000"></iframe><iframe src="report.html" width="360"></iframe>
<script>onload = () => { document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(f => {
  const d = f.contentDocument, all = s => [...d.querySelectorAll(s)];
  return {
    title: d.title, text: d.body.innerText, active: all("script, img, link, iframe, a, [src]").length,
    overflow: d.documentElement.scrollWidth - d.documentElement.clientWidth,
    curves: all("svg").filter(e => e.getBoundingClientRect().height > 150).length,
    styled: f.contentWindow.getComputedStyle(d.querySelector(".figures")).display,
    policy: d.querySelector("meta[http-equiv=Content-Security-Policy]").content,
  };
})); };</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_in_a_browser_users_text_stays_text_and_the_page_fits(tmp_path):
    result = hostile()
    result.to_html(tmp_path / "report.html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, check=True, timeout=120
    ).stdout.decode()
    desktop, phone = json.loads(html.unescape(re.search(r"(?s)<body>(.*)</body>", dom)[1]))
    for seen in (desktop, phone):
        assert MARKUP in seen["title"]
        assert [end for end in "nabsh" if MARKUP + end not in seen["text"]] == []
        assert (seen["active"], seen["overflow"], seen["curves"], seen["styled"]) == (0, 0, 1, "grid")
        assert seen["policy"].startswith("default-src 'none'")

import io
import json
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.tree import DecisionTreeClassifier

import sapper
from sapper.cli import main

ROOT = Path(__file__).parents[2]
AUDIT = "audit model.skops rows.csv --label y"


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """A stump at a = 0.5, and rows that lie 0.4, 0.1, 0.2 and 0.5 from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = DecisionTreeClassifier().fit(pd.DataFrame({"a": [0, 1], "b": 0}), ["ham", "spam"])
    skops.io.dump(model, "model.skops")
    Path("rows.csv").write_text("a,b,y\n0.1,0,ham\n0.4,0,ham\n\n0.7,0,spam\n1.0,0,spam\n")

    def run(command, **files):
        for name, text in files.items():
            Path(name.replace("_", ".")).write_text(text)
        return (main(shlex.split(command)), *capfd.readouterr())

    return run


def test_init_writes_to_a_stream_that_takes_only_text(run):
    with redirect_stdout(io.StringIO()) as stream:
        assert main(["init", "rows.csv", "--label", "y"]) == 0
    assert stream.getvalue() == run("init rows.csv --label y")[1]


def test_init_then_audit_finds_the_known_costs(run):
    status, threat, _ = run("init rows.csv --label y")
    assert status == 0
    # In steps of 0.1 the costs are 0.5, 0.2, 0.2 and 0.5, over a range of 0.9.
    status, out, err = run(f"{AUDIT} --threat t.toml --budget 0.3 --json --out new/report", t_toml=threat)
    summary = json.loads(out)
    assert (status, err) == (0, "")
    assert (summary["rows"], summary["clean_accuracy"], summary["robust_accuracy"]) == (4, 1, [0.5, 0.5])
    assert {"report.html", "result.json"} < {path.name for path in Path("new/report").iterdir()}


def test_the_summary_is_in_plain_words(run):
    status, out, _ = run("audit model.skops rows.csv --ignore y --norm linf --budget 0.15 --explain")
    assert status == 0
    assert all(words in out for words in ("1 evaded", "3 proved safe", "a (100%)", "SmallestMove"))


@pytest.mark.parametrize(("needed", "status", "outcome"), [(0.75, 0, "proved"), (0.76, 1, "failed")])
def test_the_gate_is_decided(run, needed, status, outcome):
    found, out, _ = run(f"{AUDIT} --budget 0.15 --fail-under {needed} --json")
    assert (found, json.loads(out)["gate"]["outcome"]) == (status, outcome)


def test_an_opaque_function_leaves_the_gate_undecided_and_the_json_alone(run):
    code = """
import os
def f(X):
    print("hello")
    os.write(1, b"from C")
    return (X["a"] > 0.5).map({True: "spam", False: "ham"})
"""
    status, out, err = run(
        "audit own.py:f rows.csv --label y --budget 0.01 --fail-under 0.5 --json", own_py=code
    )
    assert (status, json.loads(out)["robust_accuracy"]) == (3, [0, 1])
    assert "hello" in err
    assert "from C" in err


def test_an_npz_matrix_reaches_a_function_as_an_array(run):
    np.savez("rows.npz", X=np.array([[0.1, 0], [0.9, 0]]), y=[0, 1])
    threat, code = run("init rows.npz --label y")[1], "def f(X):\n    return (X[:, 0] > 0.5) * 1\n"
    status, out, _ = run(
        "audit own.py:f rows.npz --label y --threat t.toml --json", own_py=code, t_toml=threat
    )
    assert (status, json.loads(out)["clean_accuracy"]) == (0, 1)


@pytest.mark.parametrize(
    ("command", "files", "words"),
    [
        (f"{AUDIT} --threat t.toml", {"t_toml": "imutable = []"}, "'imutable'; did you mean 'immutable'"),
        (f"{AUDIT} --threat t.toml", {"t_toml": "immutable = ['c']"}, "no column 'c'"),
        (f"{AUDIT} --threat t.toml", {"t_toml": "one_hot = 3"}, "one_hot"),
        (f"{AUDIT} --threat t.toml", {"t_toml": "source = ['eggs']"}, "no class 'eggs'"),
        (
            f"{AUDIT} --threat t.toml",
            {"t_toml": "bounds = [0, 0.5]"},
            "rows.csv: line 5, column 'a': 0.7 is outside",
        ),
        (f"{AUDIT} --threat t.toml", {}, "t.toml"),
        (f"{AUDIT} --threat t.toml", {"t_toml": ""}, "t.toml: the file is empty"),
        (f"{AUDIT} --threat t.toml", {"t_toml": "categorical = [{a = 1}]"}, "categorical"),
        (AUDIT, {"rows_csv": "a,c,y\n1,0,spam\n"}, "rows.csv: the model needs column 'b'"),
        (AUDIT, {"rows_csv": "a,b,y\n1,0,eggs\n"}, "rows.csv: line 2: the model has no class 'eggs'"),
        (AUDIT, {"rows_csv": "a,b,y\n1,0,spam\n1,0,\n"}, "rows.csv: line 3 has no label"),
        (AUDIT, {"rows_csv": "a,b,y\n1,0,spam\n1 kg,0,spam\n"}, "line 3, column 'a': '1 kg'"),
        (AUDIT, {"model_skops": "text"}, "model.skops: cannot be read"),
        ("audit model.skops rows.csv --label z", {}, "--label: rows.csv has no column 'z'"),
        ("audit model.skops rows.csv --label a", {}, "takes 'a' as one of its features"),
        ("audit model.pkl rows.csv", {"model_pkl": "x"}, "--trust-pickle"),
        ("audit '\x1b[2J[red]\n.skops' rows.csv", {}, r"\x1b[2J[red]\n.skops: there is no such file"),
        (f"{AUDIT} --norm l3", {}, "--norm"),
        (f"{AUDIT} --budget nan", {}, "--budget"),
        (f"{AUDIT} --budget much", {}, "--budget"),
        (f"{AUDIT} --jobs 0", {}, "--jobs"),
        (f"{AUDIT} --fail-under 90", {}, "--fail-under"),
        (f"{AUDIT} --classes a,b,c", {}, "--classes"),
        (f"{AUDIT} --bugdet 1", {}, "--bugdet"),
        ("audit absent.skops rows.csv --out rows.csv/report", {}, "--out: cannot write"),
        (f"{AUDIT} --threat result.json --out .", {"result_json": "norm = 'l1'"}, "overwrite the input"),
        ("demo --out rows.csv", {}, "--out: cannot write"),
        ("audit model.skops", {}, "DATA"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run, command, files, words):
    status, out, err = run(command, **files)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_no_saved_file_can_replace_an_input(run):
    assert run(f"{AUDIT} --out report")[0] == 0
    for saved in Path("report").iterdir():
        saved.write_text("norm = 'l1'")
        assert run(f"{AUDIT} --threat {saved} --out report")[0] == 2
        assert saved.read_text() == "norm = 'l1'"


@pytest.mark.parametrize(
    "fault", [sapper.SoundnessError("x"), SystemExit(0), SystemExit(1), EOFError(), MemoryError()]
)
def test_a_fault_never_looks_like_a_decided_gate(run, monkeypatch, fault):
    def fail(*arguments, **settings):
        raise fault

    monkeypatch.setattr("sapper.cli.audit.audit", fail)
    status, out, err = run(f"{AUDIT} --fail-under 0.5")
    assert (status, out) == (4, "")
    assert "Traceback" not in err


def test_column_names_stay_inert_in_the_summary(run):
    name = "\x1b[31m[bold]a"
    rows = pd.DataFrame({name: [0.0, 1.0]})
    skops.io.dump(DecisionTreeClassifier().fit(rows, [0, 1]), "model.skops")
    status, out, _ = run("audit model.skops rows.csv", rows_csv=rows.to_csv(index=False))
    assert status == 0
    assert r"\x1b[31m[bold]a" in out
    assert "\x1b" not in out


def test_the_demo_closes_its_rows_and_its_command_runs_again(run):
    status, out, _ = run("demo --out 'my demo'")
    assert status == 0
    assert "<html" in Path("my demo/report.html").read_text(encoding="utf-8")
    status, out, _ = run(out.splitlines()[-1].removeprefix("  sapper") + " --json --budget 0.5")
    summary = json.loads(out)
    proved, at_most = summary["robust_accuracy"]
    assert 0 < proved <= at_most < summary["clean_accuracy"]
    assert at_most - proved < 0.05


def test_help_and_version_import_nothing_heavy():
    script = "import sys, sapper.cli; [sapper.cli.main(a) for a in (['--help'], ['audit', '-h'])]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert not {"numpy", "pandas", "sklearn", "numba", "matplotlib", "rich"} & set(loaded)
    version = sapper.__version__
    assert (
        subprocess.check_output([sys.executable, "-m", "sapper", "--version"], text=True)
        == f"sapper {version}\n"
    )

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from truth import VALUES, Grid, table

import sapper
from sapper.models.onnx import load_onnx

X = np.random.default_rng(0).random((23, 2)).astype(np.float32)
Y = (X.sum(axis=1) > 1).astype(int)
DISTANCE = np.abs(X.sum(axis=1) - 1)


def written(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def linear_graph(batch="N", ending="Identity", outputs=("score",)):
    """The score a + b - 1."""
    constants = {"w": np.ones((2, 1), np.float32), "b": np.full(1, -1, np.float32)}
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["logit"])]
    graph = helper.make_graph(
        nodes + [helper.make_node(ending, ["logit"], [name]) for name in outputs],
        "sum",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 2])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, 1]) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize(
    ("batch", "ending"), [("N", "Identity"), ("N", "Sigmoid"), (1, "Identity"), (4, "Sigmoid")]
)
def test_a_single_score_gives_the_closed_form(tmp_path, batch, ending):
    result = sapper.audit(str(written(linear_graph(batch, ending), tmp_path)), X[:7], Y[:7], time_limit=None)
    np.testing.assert_allclose(result.upper, DISTANCE[:7], rtol=0.01)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", [[7, 3, 5], ["b", "é", "a"]])
@pytest.mark.parametrize(
    "learner", [LogisticRegression(), RandomForestClassifier(3), MLPClassifier(4, max_iter=9)]
)
def test_labels_and_scores_match_the_exported_model(tmp_path, learner, labels, zipmap):
    learner.fit(X, np.array(labels)[(X[:, 0] * 3).astype(int)])
    model = load_onnx(written(to_onnx(learner, X[:1], options={"zipmap": zipmap}), tmp_path))
    assert model.classes_ == learner.classes_.tolist()
    np.testing.assert_allclose(np.exp(model.decision_function(X)), learner.predict_proba(X), atol=1e-5)
    clear = np.diff(np.sort(learner.predict_proba(X))[:, -2:])[:, 0] > 1e-4
    assert (model.predict(X) == learner.predict(X))[clear].all()


@pytest.mark.parametrize("learner", [LogisticRegression(C=100), SVC(kernel="linear", C=10)])
def test_a_session_gives_the_distance_to_the_plane(learner):
    learner.fit(X, Y)
    session = onnxruntime.InferenceSession(to_onnx(learner, X[:1]).SerializeToString())
    result = sapper.audit(session, X, time_limit=None)
    distance = np.abs(learner.decision_function(X)) / np.abs(learner.coef_).max()
    np.testing.assert_allclose(result.upper, distance, rtol=0.01, atol=1e-5)


def test_a_regressor(tmp_path):
    path = written(to_onnx(LinearRegression().fit(X, 2 * X[:, 0]), X[:1]), tmp_path)
    result = sapper.audit(path, X, 2 * X[:, 0], sapper.Threat(deviation=0.5))
    np.testing.assert_allclose(result.upper, 0.25, rtol=0.01)


@pytest.fixture(scope="module")
def by_column(tmp_path_factory):
    rows, y = table(0, gaps=False)
    columns = make_column_transformer(
        (StandardScaler(), ["count", "size"]),
        (StandardScaler(), ["share", "level"]),
        (OneHotEncoder(), ["colour"]),
    )
    learner = make_pipeline(columns, LogisticRegression()).fit(rows, y)
    exported = to_onnx(learner, rows[:1].astype({"share": np.float32, "level": np.float32}))
    return written(exported, tmp_path_factory.mktemp("onnx")), learner, rows[:25], y[:25]


def test_named_inputs_with_text(by_column):
    path, learner, rows, y = by_column
    grid = Grid.of("l1", "prices")
    result = sapper.audit(
        path, rows, y, grid.threat(categorical={"colour": VALUES["colour"]}), time_limit=None
    )
    grid.check(result, learner.predict, rows, y, closed=True)
    with pytest.raises(sapper.InputError, match="needs column 'share'"):
        sapper.audit(path, rows.drop(columns="share"), y)


def test_integer_inputs_stay_whole_in_any_order_of_columns(by_column):
    path, learner, rows, y = by_column
    result = sapper.audit(path, rows.iloc[:, ::-1], y, sapper.Threat(immutable=["share", "level", "colour"]))
    evaded = result.status == "evaded"
    assert evaded.sum() > 15
    assert (result.adversarial[["count", "size"]] % 1 == 0).all(axis=None)
    assert (learner.predict(result.adversarial[rows.columns]) != y)[evaded].all()


def test_names_that_the_exporter_respelt_are_found(tmp_path):
    rows = pd.DataFrame(X, columns=["1st part", "a.b"])
    learner = make_pipeline(make_column_transformer((StandardScaler(), [0, 1])), LogisticRegression()).fit(
        rows, Y
    )
    result = sapper.audit(written(to_onnx(learner, rows[:1]), tmp_path), rows.iloc[:, ::-1])
    assert (result.predicted == learner.predict(rows)).all()


def test_bad_input_gets_one_line(tmp_path, monkeypatch):
    path = written(linear_graph(), tmp_path)
    (tmp_path / "bad.onnx").write_text("no model")
    onnx.save(linear_graph(outputs=("a", "b2")), tmp_path / "two.onnx")
    for model, rows, message in [
        (path, X[:, :1], "takes 2 columns"),
        (tmp_path / "absent.onnx", X, "no such file"),
        (tmp_path / "bad.onnx", X, "cannot be read as an ONNX model"),
        (tmp_path / "two.onnx", X, "a single tensor of scores"),
        ("model.pkl", X, "not an .onnx file"),
    ]:
        with pytest.raises(sapper.InputError, match=message):
            sapper.audit(model, rows)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(sapper.InputError, match=r"pip install 'sapper\[onnx\]'"):
        load_onnx(path)


@pytest.mark.parametrize("model", ["model.onnx", "scoring:score"])
def test_the_command_line_takes_a_file_or_a_function(tmp_path, model):
    written(linear_graph(), tmp_path)
    (tmp_path / "scoring.py").write_text("def score(rows):\n    return rows['a'] + rows['b'] - 1\n")
    pd.DataFrame(X, columns=["a", "b"]).assign(y=Y).to_csv(tmp_path / "rows.csv", index=False)
    command = [
        sys.executable,
        "-m",
        "sapper",
        "audit",
        model,
        "rows.csv",
        "--label=y",
        "--budget=0.3",
        "--json",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["robust_accuracy"][1] == pytest.approx(np.mean(DISTANCE > 0.3))


def test_a_regressor_needs_a_deviation(tmp_path):
    rows = np.random.default_rng(0).random((20, 2)).astype(np.float32)
    path = written(to_onnx(LinearRegression().fit(rows, rows[:, 0]), rows[:1]), tmp_path)
    with pytest.raises(sapper.InputError, match="deviation"):
        sapper.audit(path, rows)

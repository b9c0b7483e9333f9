"""Run `sapper init` and `sapper audit` on three public tables, and check every witness without sapper.

    python benchmarks/tables.py DATA_FOLDER [--rows 300]

DATA_FOLDER holds, at any depth, german_credit.csv.gz, nsl_kdd_train20.csv.gz, phishing_url.csv.gz and
phishing_url_features.csv. Each model is trained on the rows that are not audited. The threat is the draft
that `sapper init` makes from the whole table, with a few lines edited as a user would.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import skops.io
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

COUNTS = [
    "dots",
    "hyphens",
    "at",
    "qm",
    "and",
    "or",
    "eq",
    "underscore",
    "tilde",
    "percent",
    "slash",
    "star",
    "colon",
    "comma",
    "semicolumn",
]
# As TabularBench (Simonetto, Ghamizi and Cordy, 2024) describes them.
URL_RELATIONS = [
    "length_hostname <= length_url",
    " + ".join(f"nb_{mark}" for mark in COUNTS) + " + 3 * nb_space <= length_url",
    "if nb_com > 0 then nb_dots > 0",
    "if http_in_path > 0 then nb_slash > 0",
    "3 * nb_www + 4 * nb_com + 2 * http_in_path <= length_url",
    "if nb_space > 0 then ratio_digits_url > 0",
    "if ip > 0 then ratio_digits_url > 0",
    "if port > 0 then ratio_digits_url > 0",
    "if abnormal_subdomain > 0 then ratio_digits_host > 0",
    "nb_external_redirection <= nb_redirection",
    "3 * nb_www <= length_url + 1",
    "4 * nb_com <= length_url + 1",
    "4 * ip <= length_url + 1",
    "2 * http_in_path <= length_url + 1",
]


@dataclass
class Case:
    name: str
    table: pd.DataFrame
    label: str
    source: str
    models: list[str]
    edits: dict[str, list[str]] = field(default_factory=dict)


def cases(folder):
    def read(name):
        path = next(folder.rglob(name), None) or sys.exit(f"{folder} holds no {name}")
        return pd.read_csv(path, keep_default_na=False)

    edits = {"immutable": ["age", "personal_status", "foreign_worker", "credit_history"]}
    yield Case("German credit", read("german_credit.csv.gz"), "class", "bad", ["logistic", "forest"], edits)
    edits = {"immutable": ["protocol_type", "service"], "increase_only": ["duration", "src_bytes"]}
    table = read("nsl_kdd_train20.csv.gz").drop(columns="attack_type")
    yield Case("NSL-KDD", table, "label", "attack", ["lightgbm", "xgboost"], edits)
    table = read("phishing_url.csv.gz")[[*read("phishing_url_features.csv")["feature"], "status"]]
    yield Case(
        "Phishing URLs", table, "status", "phishing", ["logistic", "xgboost"], {"relations": URL_RELATIONS}
    )


def train(kind, X, y, folder):
    """The model's file, and its own prediction as a function from rows to labels."""
    text = [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]
    if kind in ("logistic", "forest"):
        encode = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), text), remainder=StandardScaler()
        )
        forest = RandomForestClassifier(50, max_depth=6, random_state=0)
        model = make_pipeline(
            encode, LogisticRegression(max_iter=1000) if kind == "logistic" else forest
        ).fit(X, y)
        skops.io.dump(model, folder / "model.skops")
        return folder / "model.skops", model.predict
    names, codes = np.unique(y, return_inverse=True)
    dtypes = {name: pd.CategoricalDtype(sorted(X[name].unique())) for name in text}
    if kind == "xgboost":
        model, path = xgboost.XGBClassifier(max_depth=5, enable_categorical=True), folder / "model.ubj"
        model.fit(X.astype(dtypes), codes).save_model(path)
    else:
        model, path = lightgbm.LGBMClassifier(verbose=-1), folder / "model.txt"
        model.fit(X.astype(dtypes), codes).booster_.save_model(path)
    return path, lambda rows: names[model.predict(rows.astype(dict.fromkeys(text, str)).astype(dtypes))]


def sapper(*arguments: Any) -> str:
    command = [sys.executable, "-m", "sapper", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    return done.stdout if done.returncode == 0 else sys.exit(done.stderr)


def drafted_threat(case, folder):
    case.table.to_csv(folder / "all.csv", index=False)
    text = sapper("init", folder / "all.csv", "--label", case.label)
    for key, value in (case.edits | {"source": [case.source]}).items():
        text = re.sub(rf"^(# )?{key} = .*", f"{key} = {json.dumps(value)}", text, count=1, flags=re.MULTILINE)
    (folder / "threat.toml").write_text(text, encoding="utf-8")
    return tomllib.loads(text)


def valid(before, after, cost, threat, case, predict):
    """Whether each witness evades the model, obeys the threat and costs what was reported."""
    checks = [predict(after) != case.source]
    sizes = pd.DataFrame(index=before.index)
    for name in threat["categorical"]:
        checks.append(after[name].isin(case.table[name]))
        sizes[name] = (after[name].astype(str) != before[name]) * 1.0
    for name, (low, high) in threat["bounds"].items():
        checks.append(after[name].between(low, high))
        sizes[name] = (after[name] - before[name]).abs()
    checks += [sizes[name] == 0 for name in threat["immutable"]]
    checks += [after[name] >= before[name] for name in threat["increase_only"]]
    checks += [after[name] % 1 == 0 for name in threat["integer"]]
    checks += [
        ((sizes[name] / step).round() - sizes[name] / step).abs() < 1e-6
        for name, step in threat["step"].items()
    ]
    for relation in threat["relations"]:
        checks.append(after.eval(re.sub(r"if (.*) then (.*)", r"~(\1) | (\2)", relation)))
    for members in threat.get("one_hot", {}).values():
        checks.append(after[members].isin([0, 1]).all(axis=1) & (after[members].sum(axis=1) == 1))
    swaps = sum(
        (after[members] != before[members]).any(axis=1) for members in threat.get("one_hot", {}).values()
    )
    prices = pd.Series(threat["weights"])[sizes.columns]
    checks.append(np.isclose(sizes @ prices + swaps, cost, rtol=1e-6, atol=1e-12))
    return np.all(checks, axis=0)


def measure(case, kind, n_rows, folder):
    rest, rows = train_test_split(
        case.table, test_size=n_rows, stratify=case.table[case.label], random_state=0
    )
    model_file, predict = train(kind, rest.drop(columns=case.label), rest[case.label], folder)
    threat = drafted_threat(case, folder)
    rows.to_csv(folder / "rows.csv", index=False)
    options = [
        "--label",
        case.label,
        "--threat",
        folder / "threat.toml",
        "--out",
        folder / "out",
        "--jobs",
        1,
    ]
    started = time.perf_counter()
    sapper("audit", model_file, folder / "rows.csv", *options)
    seconds = time.perf_counter() - started

    result = json.loads((folder / "out/result.json").read_text())
    found = pd.DataFrame(result["per_row"])
    evaded, at_stake = found["status"] == "evaded", ~found["status"].isin(["skipped", "misclassified"])
    before = rows.drop(columns=case.label).reset_index(drop=True)[evaded]
    after = pd.read_parquet(folder / "out/witnesses.parquet")[evaded]
    good = (
        valid(before, after, found["upper"][evaded].astype(float), threat, case, predict)
        if evaded.any()
        else []
    )
    return {
        "table": case.name,
        "model": kind,
        "rows": len(rows),
        "attacked and right": at_stake.sum(),
        "witnesses": evaded.sum(),
        "valid": int(np.sum(good)),
        "closed": f"{found['exact'][at_stake].mean():.1%}",
        "audit s": round(result["seconds"], 1),
        "command s": round(seconds, 1),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_folder", type=Path)
    parser.add_argument("--rows", type=int, default=300, help="rows to audit from each table")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = [(case, kind) for case in cases(options.data_folder) for kind in case.models]
        table = pd.DataFrame([measure(case, kind, options.rows, Path(scratch)) for case, kind in runs])
    print(table.to_string(index=False))
    if (table["valid"] < table["witnesses"]).any():
        sys.exit("Some witnesses are not valid.")


if __name__ == "__main__":
    main()

"""The commands, on files of each kind."""

import contextlib
import io
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import skops.io
import torch
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from PIL import Image
from safetensors.torch import save_file
from xgboost import XGBClassifier

import sapper
from everything_cases.audits import COUNTS
from everything_cases.case import Case
from everything_cases.inputs import LOGISTIC, MLP, data, fitted, images, module, onnx_graph
from sapper import cli

FILES, BUDGET = "m.skops rows.csv --label y", "--norm linf --budget 0.03"
AUDIT = f"audit {FILES} {BUDGET} --out a"
NETWORK = """from everything_cases.case import Size
from everything_cases.inputs import network

module = network({!r}, "images")
"""

# Each of these writes a model and its rows.


def tables(size, learner=LOGISTIC, name="rows.csv"):
    skops.io.dump(fitted(learner, size, "frame"), "m.skops")
    for seed, path in enumerate([name, "others.csv"]):
        X, y = data(size, "frame", seed)
        frame = X.assign(y=y).round(4)
        writers = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
        writers[Path(path).suffix](path, index=False)


def booster(learner, save):
    return lambda size: (tables(size), save(fitted(learner, size, "frame")))


def onnx_file(size):
    tables(size)
    Path("m.onnx").write_bytes(onnx_graph(size))


def texts(size):
    model, X, y = COUNTS(size)
    skops.io.dump(model, "m.skops")
    pd.DataFrame({"text": X, "y": y}).to_csv("rows.csv", index=False)


def exported(size):
    tables(size)
    model, X, _ = module(size)
    program = torch.export.export(model.eval(), (X,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, "m.pt2")


def photos(size, folder=True):
    model, X, y = images(size)
    Path("net.py").write_text(NETWORK.format(size))
    save_file(model.state_dict(), "m.safetensors")
    pixels = (255 * X.numpy()).astype(np.uint8)
    np.savez("photos.npz", X=pixels, y=y.numpy())
    Path("photos").mkdir()
    for k, image in enumerate(pixels if folder else ()):
        Image.fromarray(image[0]).save(f"photos/{k}.png")


def audited(size):
    tables(size)
    run(AUDIT)


def stopped(size):
    """An audit that stopped with every batch in its checkpoint."""
    tables(size)
    with (
        mock.patch.object(sapper.AuditResult, "save", side_effect=OSError),
        contextlib.suppress(RuntimeError),
    ):
        run(AUDIT)
    assert list(Path("a/checkpoint").glob("chunk-*"))


def run(line):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        if cli.main(line.split()):
            raise RuntimeError(said.getvalue())


def command(title, line, write=tables, **size):
    def prepare(size):
        os.chdir(tempfile.mkdtemp(dir="."))
        write(size)
        return partial(run, line)

    words = line.split()[: 2 if line.startswith("privacy") else 1]
    return Case(f"`sapper {' '.join(words)}`{title and ', '}{title}", prepare, **size)


def on_table(title, model, write, **size):
    return command(title, f"audit {model} rows.csv --label y {BUDGET}", write, **size)


IMAGES = "--weights m.safetensors --budget 1/255 --no-certify"
CASES = [
    command("", "init rows.csv --label y", rows=500),
    command("", "init rows.csv --label y", columns=10, rows=100),
    command("CSV, a report", AUDIT, rows=500),
    command("CSV", f"audit {FILES} {BUDGET}", columns=10, rows=100),
    command("--resume", f"{AUDIT} --resume", stopped, rows=300),
    command(
        "Parquet",
        f"audit m.skops rows.parquet --label y {BUDGET}",
        partial(tables, name="rows.parquet"),
        rows=1000,
    ),
    command(
        "xlsx", f"audit m.skops rows.xlsx --label y {BUDGET}", partial(tables, name="rows.xlsx"), rows=50
    ),
    command("text", f"audit {FILES} --norm l0", texts, rows=20),
    on_table(
        "XGBoost",
        "m.json",
        booster(XGBClassifier(n_estimators=10, max_depth=4), lambda model: model.save_model("m.json")),
        rows=300,
    ),
    on_table(
        "LightGBM",
        "m.txt",
        booster(
            LGBMClassifier(n_estimators=10, verbose=-1), lambda model: model.booster_.save_model("m.txt")
        ),
        rows=300,
    ),
    on_table(
        "CatBoost",
        "m.cbm",
        booster(CatBoostClassifier(10, depth=4, verbose=0, thread_count=1), lambda m: m.save_model("m.cbm")),
        rows=300,
    ),
    on_table("ONNX", "m.onnx", onnx_file, rows=1),
    on_table("an exported module", "m.pt2 --trust-pickle", exported, rows=20),
    command("a folder of images, a report", f"audit net.py:module photos {IMAGES} --out a", photos, rows=2),
    command(
        "images in an npz file",
        f"audit net.py:module photos.npz {IMAGES}",
        partial(photos, folder=False),
        pixels=144,
        rows=10,
        training=100,
    ),
    command("", "compare a a", audited, rows=300),
    command("", f"harden {FILES} {BUDGET} --out a", rows=100),
    command("", f"poison {FILES} --out a", rows=40),
    command("", f"sanitize {FILES} --out a", rows=200),
    command("", f"privacy membership {FILES} --others others.csv --shadows 4 --out a", rows=200),
    command("", f"privacy attribute {FILES} --others others.csv --column x0", rows=50),
    command("", f"privacy extraction {FILES} --queries 100", rows=500),
    command("", f"privacy inversion {FILES}", rows=500),
    command("", f"privacy sponge {FILES} {BUDGET}", partial(tables, learner=MLP), rows=200),
]

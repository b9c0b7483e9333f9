"""Commands on PyTorch modules and images, against the closed form for linear models."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from networks import least_norms, seeded
from PIL import Image
from safetensors.torch import save_model
from torch import nn

from sapper import AuditResult, InputError, Threat
from sapper.cli import main
from sapper.cli.image_files import Images
from sapper.cli.images import prepare_images

CODE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes=3):
        super().__init__(nn.Conv2d(3, classes, (5, 6)), nn.Flatten())

def build(classes=3):
    return Net(classes)

def two():
    return Net(2)

def table():
    return nn.Linear(2, 2)

instance = Net()
"""
NAMES = np.array(["ant", "bee", "cat"])
PIXELS = np.random.default_rng(0).integers(60, 196, (12, 5, 6, 3), dtype=np.uint8)
X = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
MODULE = seeded(lambda: nn.Sequential(nn.Conv2d(3, 3, (5, 6)), nn.Flatten()))
WEIGHTS = MODULE[0].weight.detach().flatten(1)
MODULE[0].bias.data = -WEIGHTS.sum(dim=1) / 2
Y = MODULE(X).argmax(dim=1).numpy()
LEAST = least_norms(WEIGHTS.numpy(), MODULE[0].bias.detach().numpy(), X, "linf")
NET = "net.py:Net --weights w.safetensors"
BUDGET = "--budget 3/255 --time-limit inf"
STANDING = np.mean(LEAST > 3 / 255)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(CODE)
    save_model(MODULE, "w.safetensors")
    np.savez("rows.npz", x=PIXELS, y=Y)
    for row, pixels in enumerate(PIXELS):
        Path("photos", NAMES[Y[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{NAMES[Y[row]]}/{row:02}.png")
    yield lambda command: (main(shlex.split(command)), *capfd.readouterr())
    sys.modules.pop("net", None)


def figures(run, command):
    status, out, err = run(f"audit {command} {BUDGET} --json")
    assert status == 0, err
    return json.loads(out)["clean_accuracy"], json.loads(out)["robust_accuracy"][1]


@pytest.mark.parametrize(
    "command",
    [
        f"{NET} rows.npz",
        "net:build rows.npz --label y --weights w.safetensors --device cpu --batch-size 5",
        "net.py:instance photos --weights w.safetensors",
    ],
)
def test_each_way_to_name_a_module_and_its_images_gives_the_closed_form(run, command):
    assert 0 < STANDING < 1
    assert figures(run, command) == (1, STANDING)


def test_the_png_files_evade_the_module(run):
    status, out, _ = run(f"audit {NET} photos {BUDGET} --out report")
    assert status == 0
    assert "3/255" in out
    listed = pd.read_csv("report/evasions.csv", encoding="utf-8-sig")
    assert len(listed) == len(list(Path("report/evasions-png").iterdir())) == np.sum(LEAST <= 3 / 255)
    for row, label, outcome, file in listed[["row", "label", "outcome", "file"]].to_numpy():
        before, after = (
            np.array(Image.open(p)) for p in (f"photos/{file}", f"report/evasions-png/{row}.png")
        )
        assert (
            NAMES[MODULE(torch.from_numpy(after).permute(2, 0, 1)[None] / 255).argmax()] == outcome != label
        )
        assert np.abs(after.astype(int) - before).max() <= 3
    assert AuditResult.load("report").to_frame().index[listed["row"]].tolist() == listed["file"].tolist()


@pytest.mark.parametrize("data", ["photos", "rows.npz"])
def test_the_draft_for_images_is_the_default_threat(run, data):
    status, draft, _ = run(f"init {data}")
    assert (status, Threat.from_toml(draft)) == (0, Threat("linf", bounds=(0, 1), step=1 / 255))


def test_floats_are_left_as_they_are(run):
    np.savez("rows.npz", images=X.numpy(), labels=Y)
    assert Threat.from_toml(run("init rows.npz")[1]) == Threat("linf", bounds=(0, 1))
    assert figures(run, f"{NET} rows.npz") == (1, STANDING)


def test_a_folder_with_some_of_the_classes_needs_them_named(run):
    status, _, err = run(f"audit {NET} photos --ignore ant")
    assert (status, "--classes: the model has 3 outputs and the labels are 'bee', 'cat'" in err) == (2, True)
    Path("classes.txt").write_bytes("\ufeffAnt\r\nBee \r\nCat\r\n\r\n".encode())
    assert figures(run, f"{NET} photos --ignore ant --classes classes.txt")[0] == 1


def test_numbered_classes_may_be_named_by_a_range(run):
    for number, name in enumerate(NAMES, 1):
        Path("photos", name).rename(f"photos/{number}")
    assert figures(run, f"{NET} photos --ignore 1 --classes 1..3")[0] == 1


@pytest.mark.parametrize("batch", [None, 5])
def test_an_exported_model_needs_trust_and_may_have_a_fixed_batch(run, batch):
    shapes = None if batch else [{0: torch.export.Dim("batch")}]
    torch.export.save(torch.export.export(MODULE, (X[:5].contiguous(),), dynamic_shapes=shapes), "net.pt2")
    assert "--trust-pickle" in run("audit net.pt2 rows.npz")[2]
    assert figures(run, "net.pt2 rows.npz --trust-pickle --device cpu") == (1, STANDING)


def test_pickled_weights_need_trust(run):
    torch.save(MODULE.state_dict(), "w.pth")
    assert "--trust-pickle" in run("audit net.py:Net rows.npz --weights w.pth")[2]
    assert figures(run, "net.py:Net rows.npz --weights w.pth --trust-pickle") == (1, STANDING)


def test_a_module_takes_a_table(run):
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.tensor([[0.0, 0], [1, 1]]), "bias": torch.tensor([0.0, -1])})
    save_model(layer, "w.safetensors")
    Path("rows.csv").write_text("a,kind,b\n0.495,ham,0.495\n0.9,spam,0.9\n0.1,ham,0.2\n0.7,spam,0.6\n")
    assert figures(run, "net.py:table rows.csv --weights w.safetensors --label kind --out report") == (
        1,
        0.75,
    )


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("net.py:Net rows.npz", "--weights: net.py:Net is a class"),
        ("w.safetensors rows.npz", "give weights as --weights"),
        ("net.py:two rows.npz --weights w.safetensors", "w.safetensors: size mismatch for 0.weight"),
        (
            "net.py:table rows.npz --weights w.safetensors",
            "lacks 'bias', 'weight', and the module has no place for '0.b",
        ),
        ("net.py:nn.Linear rows.npz --weights w.safetensors", "calling it with no arguments failed"),
        ("net.py:Net rows.npz --weights absent.safetensors", "there is no such file"),
        ("net.py:Net rows.npz --weights net.py --trust-pickle", "cannot be read as weights"),
        ("json:loads rows.npz --device cpu", "--device: it is for a PyTorch module"),
        (f"{NET} fotos", "fotos: there is no such file or folder"),
        (f"{NET} rows.npz --device abacus", "--device"),
        (f"{NET} rows.npz --batch-size 0", "--batch-size"),
        (f"{NET} rows.npz --budget 8/0", "--budget: expected a number such as"),
        (f"{NET} rows.npz --channels middle", "--channels"),
        (f"{NET} rows.npz --resize 8", "--resize"),
        (f"{NET} photos --resize 4", "cannot predict rows of shape (3, 4, 4)"),
        (f"{NET} photos --classes ant,bee,bee", "--classes: 2 are named 'bee'"),
        (f"{NET} photos --out photos/report", "--out: the results would be mixed with the images"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run, command, words):
    status, out, err = run(f"audit {command}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_without_torch_a_command_says_what_to_install_and_a_saved_audit_loads(run):
    assert run(f"audit {NET} rows.npz {BUDGET} --out report")[0] == 0
    script = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)
sys.meta_path.insert(0, Absent())
import sapper, sapper.cli
sapper.AuditResult.load("report").save("again")
print([int(sapper.cli.main(["audit", model, "rows.npz", "--trust-pickle"])) for model in ("net.py:Net", "net.pt2")])
sapper.hardening.train
"""
    Path("net.pt2").write_text("x")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[2, 2]\n", done.stderr
    first, second, *_, last = done.stderr.splitlines()
    assert all(line.endswith("pip install 'sapper[torch]'") for line in (first, second, last))
    assert "sapper.hardening.train needs torch" in last


def test_the_layout_follows_the_model_and_is_never_guessed():
    folder, flatten = Images(PIXELS, None, files=[""] * 12), nn.Sequential(nn.Flatten(), nn.Linear(90, 2))
    with pytest.raises(InputError, match="--channels: the model accepts"):
        prepare_images(folder, flatten, Threat(), None)
    np.testing.assert_array_equal(prepare_images(folder, flatten, Threat(), None, "first").X, X)
    assert prepare_images(folder, flatten, Threat(), None, "last").X.shape == PIXELS.shape
    grey = Images(PIXELS[..., [0, 0, 0]], None, files=folder.files)
    for images in (grey, Images(PIXELS[..., 0], None), Images(PIXELS[..., :1], None)):
        rows = prepare_images(images, nn.Conv2d(1, 2, (5, 6)), Threat(), None)
        np.testing.assert_array_equal(rows.X, X[:, :1], strict=True)


@pytest.mark.parametrize(
    ("names", "outputs", "positions"),
    [
        (["3", "7"], 10, [3, 7]),
        (["3", "7"], 2, [0, 1]),
        (["207", "8"], 1000, None),
        (["no", "yes"], 1, [0, 1]),
        ([f"{k:02}" for k in range(12)], 12, list(range(12))),
        (sorted(map(str, range(12))), 12, None),
        (["n01", "n02"], 1000, None),
    ],
)
def test_names_of_classes_find_their_outputs_or_are_refused(names, outputs, positions):
    images = Images(np.zeros((len(names), 4, 4)), np.array(names), names)

    def found():
        rows = prepare_images(images, lambda x: np.zeros((len(x), outputs)), Threat(), None)
        return [(rows.classes or range(outputs)).index(label) for label in rows.y.tolist()]

    if positions is None:
        with pytest.raises(InputError, match="--classes"):
            found()
    else:
        assert found() == positions


def test_a_function_that_predicts_numbers_needs_the_names_in_order():
    images, ones = (
        Images(np.zeros((2, 4, 4)), np.array(["a", "b"]), ["a", "b"]),
        lambda x: np.ones(len(x), int),
    )
    with pytest.raises(InputError, match="--classes: the model predicts numbers"):
        prepare_images(images, ones, Threat(), None)
    assert prepare_images(images, ones, Threat(), ["c", "b", "a"]).y.tolist() == [2, 1]

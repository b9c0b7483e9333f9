import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    paths = [path for path in (ROOT / "src/sapper").rglob("*") if "__pycache__" not in path.parts]
    own = {
        path.relative_to(ROOT / "src").as_posix() for path in paths if path.is_file() and path.name[0] != "."
    }
    assert own <= packed
    data = ("py.typed", "datasets/CREDITS.md", "datasets/spambase.csv.gz", "cli/demo-threat.toml")
    assert {f"sapper/{name}" for name in data} <= packed
    assert any(name.startswith("sapper/report/") and not name.endswith(".py") for name in packed)

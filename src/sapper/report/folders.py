"""What every saved result has: a page, and a JSON document that names its format."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa
from pyarrow import parquet

from sapper._files import StrPath
from sapper._reading import check_parquet, check_zip
from sapper._version import __version__
from sapper.errors import InputError, first_line
from sapper.report import values

REPORT, RESULT = "report.html", "result.json"
_PACKING = 128  # `save` stores a cell that is 0 or 1 in a bit, and it counts as eight bytes
_DAMAGE = (
    OSError, EOFError, BadZipFile, ValueError, TypeError,
    LookupError, AttributeError, RecursionError, MemoryError, pa.ArrowException,
)  # fmt: skip


def write_page(folder: Path, html: str) -> None:
    (folder / REPORT).write_bytes(html.encode(errors="backslashreplace"))


def write_document(folder: Path, document: Mapping[str, Any]) -> None:
    """Strict JSON, with a line for each key. Arrays become lists one at a time."""
    with (folder / RESULT).open("w", encoding="ascii") as file:
        for k, (key, value) in enumerate(document.items()):
            file.write(f'{"," if k else "{"}\n "{key}": ')
            file.write(json.dumps(value, allow_nan=False, default=values.dump_array))
        file.write("\n}\n")


def within_limits(
    path: Path, columns: Sequence[str | None] = (None,), coded: Sequence[str] = (), *, cells: int = 0
) -> Path:
    """A saved npz or Parquet file, if it unpacks to no more than the limit beyond `_PACKING` times its size.

    Given `columns`, each of those has the limit to itself. Those in `coded` will be read as dictionaries.
    There is always room for the `cells` that the document leads one to expect, however well they were packed.
    """
    if not path.is_file():
        raise OSError(f"there is no file {path.name}")
    spare = _PACKING * path.stat().st_size + 8 * cells
    if path.suffix == ".npz":
        check_zip(path, spare)
    else:
        with parquet.ParquetFile(path, read_dictionary=coded) as file:
            for column in columns:
                check_parquet(file, column, spare)
    return path


@contextmanager
def document_in(directory: StrPath, kind: str, newest: int) -> Iterator[dict[str, Any]]:
    """The document of a saved ``"audit"`` or ``"poisoning"``. Errors that are raised meanwhile name the folder."""
    try:
        if not (path := Path(directory, RESULT)).is_file():
            raise InputError(f"expected a folder that holds the {RESULT} of a saved {kind}")
        document = json.loads(path.read_bytes())
        found = document.get("format") if isinstance(document, dict) else None
        if found != f"sapper-{kind}":
            inside = "; a hardening keeps its audits in the folders before and after"
            raise InputError(f"{RESULT} is not a saved {kind}{inside * (found == 'sapper-hardening')}")
        if document["version"] not in range(1, newest + 1):
            raise InputError(
                f"this sapper ({__version__}) reads result formats up to {newest}, not "
                f"{document['version']!r}; upgrade sapper to open it"
            )
        yield document
    except InputError as error:
        raise InputError(f"{directory}: {error}") from None
    except _DAMAGE as error:
        raise InputError(f"{directory}: the saved {kind} cannot be read ({first_line(error)})") from error

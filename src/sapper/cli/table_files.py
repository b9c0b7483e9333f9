"""Find the table in a file. Cells from CSV and xlsx files stay text here; `cells` gives them types."""

import csv
import gzip
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sapper._reading import check_gzip, check_parquet, check_unpacked, check_zip, parquet_chunks, reading
from sapper._types import Array
from sapper.cli.spelling import folded
from sapper.errors import InputError, listing

MAX_COLUMNS = 100_000
MAX_CELLS = 250_000_000
MAX_LINE_CHARACTERS = 2**24
_HEAD_ROWS = 200
_BLOCK_CELLS = 2**20

_Row = tuple[int, list[str]]  # a line number, and the cells on that line


@dataclass
class Sheet:
    """The columns of a file, by name.

    Attributes:
        columns: A pandas series where the format has types, and otherwise an Arrow array of trimmed text.
        lines: Where each row is in the file, if the file has lines.
        decimal: The decimal mark, if the format fixes it.
        continental: Whether semicolons part the cells, as they do where the decimal mark is a comma.
        nameless: Whether the features came as one matrix, and go to the model as one.
        notes: What was passed over.
    """

    columns: dict[str, Any]
    lines: Array | None = None
    decimal: str | None = None
    continental: bool = False
    nameless: bool = False
    notes: list[str] = field(default_factory=list)

    def place(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"


def read_sheet(path: Path, label: str | None = None) -> Sheet:
    """The table in a file. `label` helps to pick it out of a workbook."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: the name of a table ends in one of {', '.join(_FORMATS)}")
    kind, read = _FORMATS[path.suffix.lower()]
    with reading(path, kind):
        sheet = read(path, label)
        if not any(map(len, sheet.columns.values())):
            raise InputError("there are no rows of data")
        return sheet


def _check_size(n_rows: int, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise InputError(f"a table has at most {MAX_COLUMNS:,} columns, and this one has {n_columns:,}")
    if n_rows * n_columns > MAX_CELLS:
        raise InputError(f"a table has at most {MAX_CELLS:,} cells; audit a sample of the rows")


def _by_name(names: list[str], columns: Iterable[Any]) -> dict[str, Any]:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"there are {count} columns named {name!r}")
    return dict(zip(names, columns))


def _read_delimited(path: Path, label: str | None) -> Sheet:
    opener: Any = open
    if path.suffix.lower() == ".gz":
        check_gzip(path)
        opener = gzip.open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            lines = _lines(file)
            head = _head(lines)
            # A comma comes last, so it loses a tie: it also turns up inside numbers and names.
            separator = max("\t;|,", key=lambda candidate: _regularity(head, candidate))
            sheet = _tabulate(_split(chain(head, lines), separator), ragged=False)
    except UnicodeDecodeError:
        raise InputError('the text is not UTF-8; in a spreadsheet, save it as "CSV UTF-8"') from None
    sheet.continental = separator == ";"
    return sheet


def _lines(file: Any) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"a line holds at most {MAX_LINE_CHARACTERS:,} characters")
        yield line


def _head(lines: Iterator[str]) -> list[str]:
    """The first lines, and fewer of them if they are long."""
    head, size = list[str](), 0
    while len(head) < _HEAD_ROWS and size < MAX_LINE_CHARACTERS and (line := next(lines, "")):
        head.append(line)
        size += len(line)
    return head


def _regularity(lines: list[str], separator: str) -> int:
    """How many lines a separator cuts into one and the same number of cells."""
    widths: Counter[int] = Counter()
    for line in lines:
        if separator in line:
            widths["".join(line.split('"')[::2]).count(separator)] += 1
    return max((count for width, count in widths.items() if width), default=0)


def _split(lines: Iterable[str], separator: str) -> Iterator[_Row]:
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            _check_size(1, len(cells))
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {start}: {error}; is a quotation mark left open?") from None


def _tabulate(rows: Iterable[_Row], ragged: bool) -> Sheet:
    """The columns under the header. `ragged` rows may stop after their last value."""
    filled = (row for row in rows if any(map(str.strip, row[1])))
    head = list(islice(filled, _HEAD_ROWS))
    if not head:
        return Sheet({})
    start = _header_position([cells for _, cells in head])
    names = [cell.strip() for cell in head[start][1]]
    while not names[-1]:
        names.pop()
    _check_header(head[start][0], names)
    body, width = chain(head[start + 1 :], filled), len(names)
    chunks: list[list[Any]] = [[] for _ in names]
    lines: list[int] = []

    def read_block() -> list[str]:
        """One flat list, since the garbage collector would visit a list for each row again and again."""
        block: list[str] = []
        for line, cells in islice(body, max(_BLOCK_CELLS // width, 64)):
            lines.append(line)
            block += cells if len(cells) == width else _fitted(line, cells, width, ragged)
        return block

    while block := read_block():
        _check_size(len(lines), width)
        text, height = pc.utf8_trim_whitespace(pa.array(block, pa.string())), len(block) // width
        text = text.take(np.arange(len(text)).reshape(-1, width).T.ravel())
        for j, column in enumerate(chunks):
            column.append(text.slice(j * height, height))
    columns = [pa.chunked_array(column, pa.string()) for column in chunks]
    notes = (
        [f"The header was found on line {head[start][0]}; the text above it was skipped."] if start else []
    )
    for j, name in enumerate(names):
        if not name and pc.any(pc.not_equal(columns[j], "")).as_py():
            notes.append(f"Column {j + 1} has no name, and was left out.")
    named = _by_name([name for name in names if name], (c for name, c in zip(names, columns) if name))
    return Sheet(named, np.array(lines), notes=notes)


def _header_position(rows: list[list[str]]) -> int:
    """The first row that fills every column in regular use, bar the first, which may be a nameless index."""
    filled = [{j for j, cell in enumerate(cells) if cell.strip()} for cells in rows]
    later = filled[len(filled) // 2 :]
    used = {j for j, count in Counter(chain.from_iterable(later)).items() if 2 * count > len(later)}
    needed = used - {0} if len(used) > 1 else used
    return next((i for i, cells in enumerate(filled) if needed <= cells), 0)


def _check_header(line: int, names: list[str]) -> None:
    given = [name for name in names if name]
    numbers = pd.to_numeric(pd.Series(given).str.replace(",", "."), errors="coerce").dropna()
    counting = (numbers % 1 == 0).all() and (numbers.diff().dropna() > 0).all()  # 0, 1, 2 or years
    if 2 * len(numbers) > len(given) and not counting:
        raise InputError(
            f"line {line} holds numbers ({listing(given, 3)}) where a name for every column was expected"
        )


def _fitted(line: int, cells: list[str], width: int, ragged: bool) -> list[str]:
    if any(map(str.strip, cells[width:])) or (len(cells) < width and not ragged):
        raise InputError(
            f"line {line} has {len(cells)} cells, and the header has {width}: {listing(cells, 3)}"
        )
    return cells[:width] + [""] * (width - len(cells))


def _read_workbook(path: Path, label: str | None) -> Sheet:
    """The first visible worksheet that has the label among its first rows."""
    import openpyxl

    def rows(page: Any) -> Iterator[_Row]:
        page.reset_dimensions()  # the declared size may be wrong, or huge
        size = 0
        for line, values in enumerate(page.values, 1):
            if line > 2**20:
                raise InputError(f"a worksheet has at most {2**20:,} rows")
            cells = ["" if value is None else str(value) for value in values]
            size += sum(map(len, cells))  # any number of cells may share one stored text
            check_unpacked(size)
            yield line, cells

    def rank(page: Any) -> tuple[bool, bool]:
        head = [[cell for cell in cells if cell] for _, cells in islice(rows(page), _HEAD_ROWS)]
        labelled = label is not None and folded(label) in map(folded, chain.from_iterable(head))
        return labelled, sum(len(cells) > 1 for cells in head) > 1

    check_zip(path)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        pages = [page for page in book.worksheets if page.sheet_state == "visible"]
        page = max(pages, key=rank)
        sheet = _tabulate(rows(page), ragged=True)
    if len(pages) > 1:
        sheet.notes.append(f"Of {len(pages)} worksheets, {page.title!r} was read.")
    sheet.decimal = "."
    return sheet


def _read_parquet(path: Path, label: str | None) -> Sheet:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, pre_buffer=False) as file:  # buffering holds the whole file a second time
        about = file.metadata
        _check_size(about.num_rows, about.num_columns)
        _check_size(sum(chunk.num_values for chunk in parquet_chunks(file)), 1)
        check_parquet(file)
        stored = file.read()
    for j, kind in enumerate(stored.schema):
        if pa.types.is_decimal(kind.type):  # by way of text, since the direct cast is not exact
            stored = stored.set_column(j, kind.name, stored[j].cast(pa.string()).cast(pa.float64()))
    frame = stored.to_pandas(split_blocks=True, self_destruct=True).reset_index(drop=True)
    return Sheet(_by_name([str(name) for name in frame], (column for _, column in frame.items())))


def _read_npz(path: Path, label: str | None) -> Sheet:
    """Each vector is a column under its own name. One matrix may hold the columns x0, x1 and so on."""
    check_zip(path)
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    vectors = {
        name: array.ravel()
        for name, array in arrays.items()
        if array.ndim == 1 or (name == label and array.shape[1:] == (1,))
    }
    matrices = [array for name, array in arrays.items() if name not in vectors]
    if [matrix.ndim for matrix in matrices] not in ([], [2]) or len({len(a) for a in arrays.values()}) > 1:
        shapes = listing(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"expected at most one matrix, and vectors with an entry for each row; found {shapes}"
        )
    features = matrices[0].T if matrices else np.empty((0, 0))
    _check_size(features.shape[1], len(features) + len(vectors))
    names = [*(f"x{j}" for j in range(len(features))), *vectors]
    columns = (pd.Series(column, copy=False) for column in chain(features, vectors.values()))
    return Sheet(_by_name(names, columns), nameless=bool(matrices))


_FORMATS: dict[str, tuple[str, Callable[[Path, str | None], Sheet]]] = {
    ".csv": ("CSV", _read_delimited),
    ".tsv": ("TSV", _read_delimited),
    ".txt": ("CSV", _read_delimited),
    ".gz": ("CSV in gzip", _read_delimited),
    ".parquet": ("Parquet", _read_parquet),
    ".pq": ("Parquet", _read_parquet),
    ".xlsx": ("an Excel workbook", _read_workbook),
    ".npz": ("NumPy arrays without pickles", _read_npz),
}

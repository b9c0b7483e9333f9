"""What every reader of a user's file shares: size limits, and one line for whatever goes wrong."""

import gzip
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sapper.errors import InputError, first_line

MAX_FILE_BYTES = 4 * 2**30
MAX_UNPACKED_BYTES = 2 * 2**30


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Check that a file is there and not too large, and name it in any error raised while it is read."""
    try:
        if not path.is_file():
            raise InputError("this is not a regular file" if path.exists() else "there is no such file")
        if not path.stat().st_size:
            raise InputError("the file is empty")
        if why := why_too_large(path):
            raise InputError(why)
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InputError(f"{path}: cannot be read as {kind} ({first_line(error)})") from error


def why_too_large(path: Path) -> str | None:
    return f"a file holds at most {MAX_FILE_BYTES >> 30} GB" if path.stat().st_size > MAX_FILE_BYTES else None


def check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"a compressed file may unpack to at most {MAX_UNPACKED_BYTES >> 30} GB")


def check_zip(path: Path, spare: int = 0) -> None:
    """The declared sizes can be believed, as `zipfile` never reads past them."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()) - spare)


def check_gzip(path: Path) -> None:
    """A gzip file declares no size that can be believed, so unpack it once and keep nothing."""
    with gzip.open(path) as file:
        while file.read(2**20):
            check_unpacked(file.tell())


def parquet_chunks(file: Any) -> list[Any]:
    """What a `ParquetFile` declares of each column in each group of rows."""
    groups = [file.metadata.row_group(i) for i in range(file.metadata.num_row_groups)]
    return [group.column(j) for group in groups for j in range(group.num_columns)]


def check_parquet(file: Any, column: str | None = None, spare: int = 0) -> None:
    """Check a `ParquetFile`, or one column of it. It may unpack to `spare` bytes more than the limit.

    A value that repeats is stored once, so the sizes that are declared for numbers and text are not enough.
    """
    from pyarrow.types import is_dictionary

    chunks = [own for own in parquet_chunks(file) if column in (None, own.path_in_schema.split(".")[0])]
    check_unpacked(sum(own.total_uncompressed_size for own in chunks) - spare)
    check_unpacked(8 * sum(own.num_values for own in chunks) - spare)
    coded = {own.name for own in file.schema_arrow if is_dictionary(own.type)}  # these stay small
    texts = [own for own in chunks if own.physical_type == "BYTE_ARRAY" and own.path_in_schema not in coded]
    if texts:
        longest, size = max(1, *(chunk.total_uncompressed_size for chunk in texts)), -spare
        n_rows = min(256, (MAX_UNPACKED_BYTES + spare) // longest)
        names = list({chunk.path_in_schema for chunk in texts})
        for block in file.iter_batches(n_rows, columns=names, use_threads=False):
            check_unpacked(size := size + block.nbytes)

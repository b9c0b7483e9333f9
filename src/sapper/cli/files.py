"""What every reader of a user's file shares: size limits, and one line for whatever goes wrong."""

import gzip
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sapper.errors import InputError, first_line

MAX_FILE_BYTES = 4 * 2**30
MAX_UNPACKED_BYTES = 2 * 2**30


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Check that a file is there and not too large, and name it in any error raised while it is read."""
    try:
        if not path.is_file():
            raise InputError("this is not a regular file" if path.exists() else "there is no such file")
        if not 0 < (size := path.stat().st_size) <= MAX_FILE_BYTES:
            raise InputError(
                f"a file holds at most {MAX_FILE_BYTES >> 30} GB" if size else "the file is empty"
            )
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InputError(f"{path}: cannot be read as {kind} ({first_line(error)})") from error


def check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise InputError(f"a compressed file may unpack to at most {MAX_UNPACKED_BYTES >> 30} GB")


def check_zip(path: Path) -> None:
    """The declared sizes can be believed, as `zipfile` never reads past them."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked(sum(member.file_size for member in archive.infolist()))


def check_gzip(path: Path) -> None:
    """A gzip file declares no size that can be believed, so unpack it once and keep nothing."""
    with gzip.open(path) as file:
        while file.read(2**20):
            check_unpacked(file.tell())

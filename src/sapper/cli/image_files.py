"""Read images, and other rows of several dimensions, from a folder or an npz file."""

import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sapper._reading import check_zip, reading
from sapper._types import Array
from sapper.cli.source import Source
from sapper.errors import InputError, hint, listing

MAX_VALUES = 500_000_000
MAX_PIXELS = 64_000_000
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jfif": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
_LABELS = re.compile(r"(^|[^a-z])(y|labels?|targets?)([^a-z]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Images:
    """Rows as their file holds them. A folder's are RGB bytes with the channels last.

    Attributes:
        names: The classes that the data names, with or without rows. None where the labels are numbers.
        files: For a folder, each row's file within it.
    """

    values: Array
    labels: Array | None
    names: list[str] | None = None
    files: list[str] | None = None
    notes: list[str] = field(default_factory=list)


def holds_images(path: Path) -> bool:
    """Whether data is for `read_images`, as opposed to a table."""
    if not (path.suffix or path.exists()):
        raise InputError(f"{path}: there is no such file or folder")
    if path.suffix.lower() != ".npz" or path.is_dir():
        return path.is_dir()
    with reading(path, "NumPy arrays without pickles"):
        return any(len(shape) > 2 for shape in _shapes(path).values())


def read_images(source: Source) -> Images:
    source.refuse("decimal", "text", as_it="holds images")
    if source.path.is_dir():
        source.refuse("label", as_it="is a folder, whose subfolders give the labels")
        return _read_folder(source.path, source.ignore, _size(source.resize))
    source.refuse("resize", as_it="is not a folder of images")
    with reading(source.path, "NumPy arrays without pickles"):
        return _read_npz(source.path, source.label, source.ignore)


def _check_size(shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise InputError(f"images hold from 1 to {MAX_VALUES:,} values in all, and these have shape {shape}")


def _shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The shape of each array, from its header alone."""
    check_zip(path)
    shapes, npy = {}, np.lib.format
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as file:
                read = (
                    npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
                )
                shapes[name.removesuffix(".npy")] = read(file)[0]
    return shapes


def _read_npz(path: Path, label: str | None, ignore: Sequence[str]) -> Images:
    shapes = _shapes(path)
    for name in {label, *ignore} - {None, *shapes}:
        raise InputError(f"there is no array {name!r}; {hint(name, shapes)}")
    kept = {name: shape for name, shape in shapes.items() if name not in ignore}
    found = [name for name, shape in kept.items() if len(shape) > 2 and name != label]
    found = [name for name in found if label and kept[name][:1] == shapes[label][:1]] or found
    if len(found) != 1:
        raise InputError(f"expected one array of images, found {listing(found) or 'none'}; see --ignore")
    _check_size(kept[found[0]])
    notes = []
    if label is None:
        named = [name for name in kept if name not in found and _LABELS.search(name)]
        named = [name for name in named if kept[name][:1] == kept[found[0]][:1]] or named
        if len(named) > 1:
            raise InputError(f"the labels may be {listing(named)}; choose with --label")
        label = named[0] if named else None
        if label is None and (others := sorted(kept.keys() - found)):
            notes.append(f"There are no labels, unless --label names one of {listing(others)}.")
    with np.load(path, allow_pickle=False) as archive:
        values, labels = archive[found[0]], None if label is None else archive[label]
    if values.dtype.kind not in "biuf":
        raise InputError(f"array {found[0]!r} holds {values.dtype}, not real numbers")
    if labels is None or labels.dtype.kind not in "SU":
        return Images(values, labels, notes=notes)
    return Images(values, labels.astype(str), np.unique(labels).astype(str).tolist(), notes=notes)


def _size(resize: str | None) -> tuple[int, int] | None:
    if resize is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:[xX]([1-9]\d{0,3}))?", resize)):
        raise InputError(
            f"--resize: expected a size such as 224, or 320x240 with the width first, got {resize!r}"
        )
    return int(match[1]), int(match[2] or match[1])


def _read_folder(folder: Path, ignore: Sequence[str], size: tuple[int, int] | None) -> Images:
    paths, names, notes = _listed(folder, ignore)
    width, height = size or _pixels(paths[0], None)[0].shape[1::-1]
    shape, see_through = (len(paths), height, width, 3), []
    try:
        _check_size(shape)
    except InputError as error:
        raise InputError(f"{folder}: {error}; audit fewer, or use --resize") from None
    values, files = np.empty(shape, np.uint8), [path.relative_to(folder).as_posix() for path in paths]
    for row, path in enumerate(paths):
        pixels, transparent = _pixels(path, size)
        if pixels.shape != shape[1:]:
            raise InputError(
                f"{folder}: {files[0]!r} is {width}x{height} and {files[row]!r} is "
                f"{pixels.shape[1]}x{pixels.shape[0]}; give the model's size with --resize"
            )
        values[row] = pixels
        see_through += [files[row]] * transparent
    if see_through:
        notes.append(f"Transparent images were laid on white: {listing(see_through, 3)}.")
    labels = np.array([path.parent.name for path in paths]) if names else None
    return Images(values, labels, names or None, files, notes)


def _listed(folder: Path, ignore: Sequence[str]) -> tuple[list[Path], list[str], list[str]]:
    """The image files in order, the names of the class folders, and notes."""
    top = _entries(folder)
    for name in {Path(name).name for name in ignore} - {entry.name for entry in top}:
        raise InputError(f"--ignore: {folder} holds no {name!r}; {hint(name, [entry.name for entry in top])}")
    top = [entry for entry in top if entry.name not in {Path(name).name for name in ignore}]
    classes = [entry for entry in top if entry.is_dir()]
    inner = [entry for own in classes for entry in _entries(own)]
    for deeper in filter(Path.is_dir, inner):
        raise InputError(
            f"{deeper}: a class's folder holds only images; name the folder that holds the classes"
        )
    loose, labelled = (
        [e for e in own if e.suffix.lower() in _FORMATS and e not in classes] for own in (top, inner)
    )
    if loose and labelled:
        raise InputError(
            f"{folder}: {loose[0].name!r} is in no class's folder, unlike {labelled[0].parent.name!r}'s images; "
            "move it, or use --ignore"
        )
    if not (paths := loose or labelled):
        raise InputError(f"{folder}: there are no images, whose names end in {', '.join(_FORMATS)}")
    stray = sorted(str(entry.relative_to(folder)) for entry in {*top, *inner} - {*paths, *classes})
    notes = [f"Files that are not read as images were skipped ({len(stray):,}): {listing(stray, 3)}."]
    return paths, [own.name for own in classes if labelled], notes * bool(stray)


def _entries(folder: Path) -> list[Path]:
    try:
        shown = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
        return sorted(shown, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder}: cannot be listed ({error.strerror})") from None


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"an image has at most {MAX_PIXELS:,} pixels")
    with reading(path, "an image"):
        try:
            image = Image.open(path, formats=sorted(set(_FORMATS.values())))
        except Image.DecompressionBombError:
            raise too_large from None
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image


def _pixels(path: Path, size: tuple[int, int] | None) -> tuple[Array, bool]:
    """An image as it is seen, in RGB, and whether any of it is transparent."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if transparent := image.mode == "RGBA" and image.getchannel("A").getextrema()[0] != 255:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert("RGB")
        if size:
            image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
        return np.asarray(image), transparent

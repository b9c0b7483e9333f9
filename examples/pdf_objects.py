"""Evade a PDF classifier by changing real files, while a real parser still finds the marker in them.

The files are generated and harmless: a line of text stands for the content that an adversary wants to keep.
The features are counts of keywords in the raw bytes, as in PDFRate. Needs pypdf.
"""

from io import BytesIO

import numpy as np
from pypdf import PdfReader, PdfWriter
from pypdf.annotations import Text
from pypdf.generic import ContentStream, DictionaryObject, NameObject
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import sapper

MARKER = "HARMLESS-TEST-MARKER"
KEYWORDS = [b" obj", b"/Page\n", b"/Font", b"stream", b"/Annot\n", b"/Title", b"/Author"]
FONT = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}


def names(entries):
    """Nested dictionaries of names, as PDF objects."""
    if isinstance(entries, str):
        return NameObject(entries)
    return DictionaryObject({NameObject(key): names(value) for key, value in entries.items()})


def write_page(writer, text):
    page, content = writer.add_blank_page(595, 842), ContentStream(None, writer)
    page[NameObject("/Resources")] = names({"/Font": {"/F1": FONT}})
    content.set_data(f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET".encode())
    page.replace_contents(content)


def saved(writer):
    file = BytesIO()
    writer.write(file)
    return file.getvalue()


def generate(marked, rng):
    """Marked files are short, full of notes, and seldom have a title."""
    writer = PdfWriter()
    for number in range(rng.integers(1, 3) if marked else rng.integers(3, 7)):
        write_page(
            writer, MARKER if marked and number == 0 else "Minutes of the meeting. " * rng.integers(1, 9)
        )
    for _ in range(rng.integers(1, 4) if marked else rng.integers(0, 2)):
        writer.add_annotation(0, Text(rect=(50, 50, 90, 90), text="A note"))
    if rng.random() < (0.1 if marked else 0.9):
        writer.add_metadata({"/Title": "Minutes", "/Author": "The secretary"})
    return saved(writer)


def count_keywords(files):
    return np.array([[len(file), *map(file.count, KEYWORDS)] for file in files])


def add_page(file, rng):
    writer = PdfWriter(clone_from=BytesIO(file))
    write_page(writer, "Minutes of the meeting. " * rng.integers(1, 9))
    return saved(writer)


def delete_page(file, rng):
    """This can take the marker with it, which the check then notices."""
    writer = PdfWriter(clone_from=BytesIO(file))
    del writer.pages[int(rng.integers(len(writer.pages)))]
    return saved(writer)


def add_title(file, rng):
    writer = PdfWriter(clone_from=BytesIO(file))
    writer.add_metadata({"/Title": "Minutes", "/Author": "The secretary"})
    return saved(writer)


def add_comment(file, rng):
    """A parser skips a comment before the last pointer, but the counts include it (Šrndić and Laskov, 2014)."""
    body, _, pointer = file.rpartition(b"startxref")
    return body + b"% " + KEYWORDS[rng.integers(len(KEYWORDS))].rstrip() * 3 + b"\nstartxref" + pointer


def shows_marker(original, changed):
    return any(MARKER in page.extract_text() for page in PdfReader(BytesIO(changed), strict=True).pages)


rng = np.random.default_rng(0)
labels = np.array(["marked", "plain"] * 44)
files = [generate(label == "marked", rng) for label in labels]
model = make_pipeline(FunctionTransformer(count_keywords), RandomForestClassifier(20, random_state=0))
model.fit(files[8:], labels[8:])

threat = sapper.Threat(
    mutations=[add_page, delete_page, add_title, add_comment],
    still_works=shows_marker,
    source=["marked"],
    budget=4,
    access="scores",
    queries=200,
)
result = sapper.audit(model, files[:8], labels[:8], threat, time_limit=None)

print(result)
for row, steps in result.changes().groupby("row"):
    witness = result.adversarial[row]
    print(
        f"File {row} passes as {model.predict([witness])[0]} after {', '.join(steps['feature'])} "
        f"({result.queries[row]} queries); marker found: {shows_marker(files[row], witness)}"
    )
assert result.counts["evaded"] == 4

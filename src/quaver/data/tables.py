"""Text files and tables as people and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from quaver.data.dataset import DataError

Row: TypeAlias = tuple[int, list[str]]  # the line that it starts on, and its cells

LABEL_COLUMNS = ("label", "labels", "class", "target", "category", "sentiment", "gold_label")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITERS = "\t,;|"
_HEADER_WITHIN = 30  # rows; titles and notes may come before it
_MARKS = (  # UTF-32 first: one of its marks begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path) -> str:
    """The file's text, with every kind of line ending made a newline."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    if encoding is None and b"\0" in raw:
        encoding = "utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be"
        if raw.count(0) * 16 < len(raw):
            raise DataError(f"{path} is not a text file: it holds zero bytes")
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        text = _as_western(path, raw, None if encoding else error.start)
    if re.search("[\0-\x08]", text):
        raise DataError(f"{path} is not a text file: it holds control characters")
    return re.sub("\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def _as_western(path: Path, raw: bytes, first_fault: int | None) -> str:
    """Excel's plain "CSV" is Windows-1252 in the West, where accents seldom come in long runs."""
    if first_fault is None:
        raise DataError(f"{path} is damaged or is not a text file")
    line = raw.count(b"\n", 0, first_fault) + 1
    partly_utf8 = not raw.decode("utf-8", "ignore").isascii()
    if partly_utf8 or re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", raw):
        raise DataError(f"{path}, line {line}, is not UTF-8; save the file as UTF-8")
    warnings.warn(f"{path}, line {line}, is not UTF-8; reading it as Windows-1252", stacklevel=1)
    return raw.decode("cp1252")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    lines = enumerate((line.strip() for line in read_text(path).split("\n")), 1)
    return [(number, line) for number, line in lines if line]


def plain(name: str) -> str:
    """A name without the differences that people overlook: case, spaces and separators."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]

    def find(self, name: str | None, usual: Iterable[str] = ()) -> int | None:
        """The column called `name`, which must exist, or else the first with a usual name."""
        for wanted in usual if name is None else [name]:
            found = [i for i, title in enumerate(self.header) if plain(title) == plain(wanted)]
            if len(found) > 1:
                raise DataError(f"{self.path} has {len(found)} columns named {wanted!r}")
            if found:
                return found[0]
        if name is not None:
            raise DataError(f"{self.path} has no column {name!r}; {self.columns}")
        return None

    @property
    def columns(self) -> str:
        return f"its columns are {', '.join(repr(title[:40]) for title in self.header)}"


def read_table(path: Path, known: Collection[str]) -> Table:
    """The header is the early row that has most of the `known` column names."""
    if path.suffix.lower() in JSON_SUFFIXES:
        return _read_json(path)
    text = re.sub(r'\A"?sep=.?"?\n', "\n", read_text(path))  # Excel's hint; we find it anyway
    names = {plain(name) for name in known}

    def merit(cells: list[str]) -> tuple[int, int]:
        return sum(plain(cell) in names for cell in cells), sum(map(bool, cells))

    start = "\n".join(text.split("\n", 4 * _HEADER_WITHIN)[: 4 * _HEADER_WITHIN])
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    candidates = [
        (merit(cells), -line, delimiter == usual, delimiter)
        for delimiter in _DELIMITERS
        for line, cells in _rows(start, delimiter, strict=False)[:_HEADER_WITHIN]
    ]
    if not candidates:
        raise DataError(f"{path} is empty")
    (matches, _), line, _, delimiter = max(candidates)
    if not matches:  # the caller will say which names it looked for, beside those of the top row
        _, line, _, delimiter = max(candidates, key=lambda c: (c[1], c[0], c[2]))
    body = "\n" * (-line - 1) + text.split("\n", -line - 1)[-1]
    if not any(mark in body.lstrip("\n").partition("\n")[0] for mark in _DELIMITERS):
        delimiter = "\t"  # one column, so its commas and semicolons are text
    (_, header), *rows = split_rows(path, body, delimiter)
    width = max(i for i, title in enumerate(header) if title) + 1
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise DataError(
                f"{path}, line {number}, has {len(cells)} cells but the header has "
                f"{len(header)}; put quotes around text that holds {delimiter!r}"
            )
    kept = [(n, (cells + [""] * width)[:width]) for n, cells in rows if cells != header]
    return Table(path, header[:width], kept)


def split_rows(path: Path, text: str, delimiter: str) -> list[Row]:
    """Spreadsheets quote the cells of a tab-separated file; datasets often leave quotes bare."""
    bare = _rows(text, delimiter, quoting=csv.QUOTE_NONE) if delimiter == "\t" else None
    try:
        quoted = _rows(text, delimiter, strict=True)
    except csv.Error as error:
        if bare is None:
            raise DataError(f"{path}, {error}; check its quotation marks") from None
        return bare
    if bare and len(bare) != len(quoted) and len({len(cells) for _, cells in bare}) == 1:
        return bare if len(bare[0][1]) > 1 else quoted
    return quoted


def _rows(text: str, delimiter: str, **dialect: Any) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append((line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from None
    return rows


def _read_json(path: Path) -> Table:
    """One object a line, or one list of objects. A bare string stands for {"text": it}."""
    text = read_text(path)
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    records: list[tuple[int, Any]] = []
    position, counted, line = 0, 0, 1
    while (position := _skip(space, text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {line}, is not JSON: {error}") from None
        records.append((line, value))
    if len(records) == 1 and isinstance(records[0][1], list):
        records = list(enumerate(records[0][1], 1))
    records = [(n, {"text": value} if isinstance(value, str) else value) for n, value in records]
    if not records:
        raise DataError(f"{path} is empty")
    titles: dict[str, str] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise DataError(f'{path}, line {number}, is not an object like {{"text": "..."}}')
        titles |= {plain(key): key for key in record if plain(key) not in titles}
    return Table(path, list(titles.values()), [(n, _cells(x, list(titles))) for n, x in records])


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _cells(record: dict[str, Any], keys: Sequence[str]) -> list[str]:
    values = {plain(key): value for key, value in record.items() if value is not None}
    # JSON can spell half of a surrogate pair, which is not text.
    return [str(values.get(key, "")).encode(errors="replace").decode().strip() for key in keys]

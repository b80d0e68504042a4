"""Reads Sokoban levels from XSB, `.sok`, `.slc` and Boxoban files."""

import codecs
import itertools
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

MAX_BYTES = 2**24
MAX_SIDE = 64

_ALIASES = str.maketrans("-_\N{NO-BREAK SPACE}pPbB", "   @+$*")
_ROW = re.compile(r"(?:\d*[-_#@+$*.pPbB|( \t\N{NO-BREAK SPACE}]|\))+", re.ASCII)
# A numbered title, a count of 0, or a count of 1 in what may be a plain row.
_NO_ROW = re.compile(r"^\s*#\s*\d+\.$|(?<!\d)0|^[^|]*(?<!\d)1(?!\d)[^|]*$")
_FOREIGN = re.compile(r"[^-_#@+$*.pPbB|()\s0-9]|[0-9]+$|(?<!\d)[01](?!\d)")
_COMMENT_START = re.compile(r"comments?\s*:", re.IGNORECASE)
_COMMENT_END = re.compile(r"comments?[-_ ]?end\s*:?", re.IGNORECASE)


class Level(NamedTuple):
    """A well-formed level."""

    rows: list[str]
    inside: int  # bit `row * (MAX_SIDE + 1) + col`: a cell that no wall keeps the player from
    origin: str  # where it came from, for messages


class _MalformedError(Exception):
    """Takes the row at fault, from 0, and what is wrong."""


def read_levels(path: str | os.PathLike) -> list[list[str]]:
    """Returns each level of the file as XSB rows, with spaces for floor and no common indent.

    Titles, comments and solutions are passed over. A malformed level raises a `ValueError` with
    the file, the line and the cause.
    """
    return [level.rows for level in read(path)]


def read(path: str | os.PathLike) -> list[Level]:
    content = _text(path)
    is_xml = re.match(r"\s*<(\?xml|SokobanLevels|!DOCTYPE|!--)", content)
    levels = _from_xml(content, path) if is_xml else _from_lines(_lines(content), path)
    if not levels:
        raise ValueError(f"{path} holds no level. Give a file with boards such as #@$.# in walls.")
    return levels


def _from_xml(content: str, path: str | os.PathLike) -> list[Level]:
    """An `.slc` file has a `Level` for each level, with an `L` for each row."""
    if "<!ENTITY" in content:  # They can multiply.
        raise ValueError(f"{path} is XML that defines entities. Remove its <!DOCTYPE ...>.")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(f"{path} is not well-formed XML: {error}. Mend that place.") from None
    return [
        from_rows([row.text or "" for row in level.iterfind("{*}L")], f"{path}, level {number}")
        for number, level in enumerate(root.iterfind(".//{*}Level"), 1)
    ]


def _from_lines(lines: list[tuple[int, str]], path: str | os.PathLike) -> list[Level]:
    texts = _uncommented([text for _, text in lines])
    lines = [(number, text) for (number, _), text in zip(lines, texts, strict=True)]
    levels, rest = [], list(texts)
    for first, stop in _blocks(texts):
        rest[first:stop] = [""] * (stop - first)
        numbers: list[int] = []
        rows: list[str] = []
        try:
            for number, text in lines[first:stop]:
                numbers.append(number)
                if not _is_row(text):
                    rows.append(text)
                    raise _MalformedError(len(rows) - 1, _unknown(text))
                rows += _expand(text, len(rows))
                numbers += [number] * (len(rows) - len(numbers))
            levels.append(_level(rows, f"{path}, line {numbers[0]}"))
        except _MalformedError as error:
            row, cause = error.args
            # A row with a stray character passes for a title, and cuts its level in two.
            beside = lines[stop : stop + 1] + lines[max(first - 1, 0) : first]
            number, cause = next(_strays(beside), (numbers[row], cause))
            raise ValueError(f"{path}, line {number}: {cause}") from None
    for first in _foreign_boards(rest):
        raise ValueError(
            f"{path}, line {lines[first][0]}: this looks like a level in unknown symbols. Use "
            "# @ + $ * . and a space or, if it is no level, make it a comment with ;"
        )
    return levels


def _foreign_boards(lines: list[str]) -> Iterator[int]:
    """The first line of each frame of one symbol, with several others and no words inside."""
    stop = 0
    for wall, group in itertools.groupby(map(str.strip, lines), lambda line: line[:1]):
        rows = list(group)
        first, stop = stop, stop + len(rows)
        if wall and len(rows) > 2 and all(row.endswith(wall) for row in rows):
            inside = " ".join(rows).replace(wall, " ")
            closed = all(set(row) <= {wall, " "} for row in (rows[0], rows[-1]))
            if closed and len(set(inside)) > 2 and not re.search("[A-Z]?[a-z]{3}|[A-Z]{5}", inside):
                yield first


def from_rows(rows: Sequence[str], origin: str) -> Level:
    """Checks a level that is not from a file."""
    try:
        if isinstance(rows, str):
            raise _MalformedError(0, "it is one string. Give a level as a list of rows.")
        return _level([row.translate(_ALIASES) for row in rows], origin)
    except _MalformedError as error:
        raise ValueError(f"{origin}, row {error.args[0] + 1}: {error.args[1]}") from None


def _text(path: str | os.PathLike) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Give a level file.") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over 16 MiB, the limit for a level file. Use a part of it.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8")
    except UnicodeDecodeError:  # Boards are ASCII, so only titles and comments can differ.
        text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    return re.sub("[\ufeff\u200b\x1a\f]", "", text)  # Joined or pasted files have them anywhere.


def _lines(text: str) -> list[tuple[int, str]]:
    """The lines with their numbers, whatever their ends."""
    lines = list(enumerate((line.rstrip() for line in re.split(r"\r\r\n|\r\n|\r|\n", text)), 1))
    if not any(a and b for (_, a), (_, b) in itertools.pairwise(lines)):  # double-spaced
        return [
            line for line, (_, above) in zip(lines, [(0, ""), *lines], strict=False) if not above
        ]
    return lines


def _uncommented(lines: list[str]) -> list[str]:
    """The lines with their comments blanked. A long comment may quote a board."""
    texts, opened = [re.split(r";|::", line, maxsplit=1)[0].rstrip() for line in lines], None
    for i, line in enumerate(lines):
        if _COMMENT_START.match(line.strip()):
            opened = i
        elif opened is not None and _COMMENT_END.fullmatch(line.strip()):
            texts[opened:i], opened = [""] * (i - opened), None
    return texts


def _is_row(text: str) -> bool:
    return "#" in text and bool(_ROW.fullmatch(text)) and not _NO_ROW.search(text)


def _blocks(lines: list[str]) -> Iterator[tuple[int, int]]:
    """The first line of each board, and the line after its last. Damaged boards count too."""

    def kind(line: str) -> str:
        if _is_row(line):
            return "rows" if "|" in line.removesuffix("|") else "row"
        return "damaged" if line.count("#") > 1 else "text"

    stop = 0
    for name, group in itertools.groupby(lines, kind):
        block = list(group)
        first, stop = stop, stop + len(block)
        if name == "damaged":
            text = "".join(block)
            if (len(block) > 2 or "|" in text) and re.search("[@+$*]", text):
                yield first, stop
        elif name == "rows":
            yield from _one_line_boards(lines, first, stop)
        elif name == "row":
            # Walls alone are a rule or a banner, unless they belong to a damaged row.
            beside = filter(_is_nearly_row, lines[max(first - 1, 0) : stop + 1])
            if re.search("[@+$*.pPbB]", "".join([*block, *beside])):
                yield first, stop


def _is_nearly_row(text: str) -> bool:
    return bool(re.search("[@+$*]", text)) and len(_FOREIGN.findall(text)) <= 2


def _one_line_boards(lines: list[str], first: int, stop: int) -> Iterator[tuple[int, int]]:
    """Run-length lines are a level each if each has a player, and else one level together."""
    if all(re.search("[@+pP]", line) for line in lines[first:stop]):
        yield from ((i, i + 1) for i in range(first, stop))
    else:
        yield first, stop


def _expand(line: str, row: int) -> list[str]:
    """The rows of a line, in which `4#` is ####, `2(#-)` is #-#- and `|` ends a row."""
    line = line.translate(_ALIASES)
    if not re.search(r"[\d|()]", line):
        return [line]
    groups, counts = [""], []
    for digits, char in re.findall(r"(\d*)(\D)", line):
        count = int(digits[:6] or 1)
        if char == "(":
            groups.append("")
            counts.append(count)
            continue
        if char == ")" and not counts:
            raise _MalformedError(row, "a ) has no (. Balance the brackets.")
        text, count = (groups.pop(), counts.pop()) if char == ")" else (char, count)
        if len(groups[-1]) + len(text) * count > 2 * MAX_SIDE**2 or len(groups) > MAX_SIDE:
            raise _MalformedError(row, _TOO_LARGE)
        groups[-1] += text * count
    if counts:
        raise _MalformedError(row, "a ( has no ). Balance the brackets.")
    return groups[0].removesuffix("|").split("|")


_TOO_LARGE = f"the level is over {MAX_SIDE} cells high or wide, which is the limit. Remove it."


def _strays(lines: list[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for number, line in lines:
        if not _is_row(line) and re.fullmatch(r"#.*#", line.strip()):
            yield number, _unknown(line)


def _unknown(text: str) -> str:
    found = _FOREIGN.search(text)
    char = found[0] if found else text
    return f"{char!r} is not part of a level. Use # @ + $ * . and a space, - or _ for floor."


def _level(rows: list[str], origin: str) -> Level:
    rows = [row.rstrip() for row in textwrap.dedent("\n".join(rows)).split("\n")]
    for i, row in enumerate(rows):
        if i >= MAX_SIDE or len(row) > MAX_SIDE:
            raise _MalformedError(i, _TOO_LARGE)
        if found := re.search(r"[^#@+$*. ]", row):
            raise _MalformedError(i, _unknown(found[0]))
    players = [i for i, row in enumerate(rows) for _ in range(row.count("@") + row.count("+"))]
    if not players:
        raise _MalformedError(0, "the level has no player. Add one @, or + on a target.")
    if len(players) > 1:
        raise _MalformedError(
            players[1], "the level has a second player. Keep one, or part levels by a blank line."
        )
    inside = _inside(rows)
    text = "".join(rows)
    boxes, targets = (sum(map(text.count, chars)) for chars in ("$*", ".*+"))
    if boxes != targets or not boxes:
        raise _MalformedError(
            0,
            f"the level has {boxes} box(es) and {targets} target(s). "
            "Give it as many of each, and at least one.",
        )
    return Level(rows, inside, origin)


def _inside(rows: list[str]) -> int:
    """Floods from the player, with the whole level as the bits of one integer."""
    stride = MAX_SIDE + 1
    text = "".join(row.ljust(stride, "?") for row in rows)[::-1]

    def where(chars: str) -> int:
        return int(text.translate({ord(c): "01"[c in chars] for c in "#@+$*. ?"}), 2)

    walls, region, cells = where("#"), where("@+"), where("#@+$*. ")
    enclosed = cells & cells << 1 & cells >> 1 & cells << stride & cells >> stride
    while not (leaks := region & ~enclosed):
        grown = (region | region << 1 | region >> 1 | region << stride | region >> stride) & ~walls
        if grown == region:
            return region
        region = grown
    row, col = divmod(leaks.bit_length() - 1, stride)
    raise _MalformedError(row, f"the player can leave at column {col + 1}. Close the outer wall.")

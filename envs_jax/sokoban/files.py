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

_TOO_LARGE = f"the level is over {MAX_SIDE} cells high or wide, which is the limit. Remove it."

# Other spellings of floor, the player and boxes, and their XSB symbols.
_ALIASES = str.maketrans("-_\N{NO-BREAK SPACE}pPbB", "   @+$*")
_ROW = re.compile(r"(?:\d*[-_#@+$*.pPbB|( \t\N{NO-BREAK SPACE}]|\))+", re.ASCII)
# Lines that match `_ROW` but are not rows: a numbered title, a count of 0, or a count of 1 in what
# may be a plain row.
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
    """An error in a level. Its arguments are the row, counted from 0, and what is wrong."""


def read_levels(path: str | os.PathLike) -> list[list[str]]:
    """Reads a level file, and returns each level as a list of rows in the XSB format.

    In the result, floor is a space, and any common indent is removed. Titles, comments and
    solutions are skipped. A malformed level raises a `ValueError` that names the file, the line and
    the cause.
    """
    return [level.rows for level in read(path)]


def read(path: str | os.PathLike) -> list[Level]:
    """Returns the levels of a file, or raises a `ValueError` if it has none or a malformed one."""
    content = _read_text(path)
    is_xml = re.match(r"\s*<(\?xml|SokobanLevels|!DOCTYPE|!--)", content)
    levels = _from_xml(content, path) if is_xml else _from_lines(_numbered_lines(content), path)
    if not levels:
        raise ValueError(
            f"{path} holds no level. Give a file of levels in the XSB format, in which a row looks "
            "like #@$.#"
        )
    return levels


def _from_xml(content: str, path: str | os.PathLike) -> list[Level]:
    """Returns the levels of an `.slc` file, which has `Level` elements with an `L` for each row."""
    if "<!ENTITY" in content:  # Nested entities can expand to a huge text.
        raise ValueError(f"{path} is XML that defines entities. Remove its <!DOCTYPE ...>.")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except ElementTree.ParseError as error:
        raise ValueError(
            f"{path} is not well-formed XML: {error}. Fix the file at that position."
        ) from None
    levels = []
    for number, level in enumerate(root.iterfind(".//{*}Level"), 1):
        rows = [row.text or "" for row in level.iterfind("{*}L")]
        levels.append(from_rows(rows, f"{path}, level {number}"))
    return levels


def _from_lines(lines: list[tuple[int, str]], path: str | os.PathLike) -> list[Level]:
    """Returns the levels of a plain text file, given its lines with their numbers."""
    texts = _uncommented([text for _, text in lines])
    lines = [(number, text) for (number, _), text in zip(lines, texts, strict=True)]
    levels = []
    rest = list(texts)  # The boards are blanked out of this copy as they are read.
    for first, stop in _board_spans(texts):
        rest[first:stop] = [""] * (stop - first)
        numbers: list[int] = []  # the line number of each row
        rows: list[str] = []
        try:
            for number, text in lines[first:stop]:
                numbers.append(number)
                if not _is_row(text):
                    rows.append(text)
                    raise _MalformedError(len(rows) - 1, _unknown_symbol_message(text))
                rows += _expand(text, len(rows))
                numbers += [number] * (len(rows) - len(numbers))
            levels.append(_checked_level(rows, f"{path}, line {numbers[0]}"))
        except _MalformedError as error:
            row, cause = error.args
            number = numbers[row]
            # A row with a stray character passes for a title, and cuts its level in two.
            line_below = lines[stop : stop + 1]
            line_above = lines[max(first - 1, 0) : first]
            for neighbour_number, neighbour in line_below + line_above:
                if _has_stray_symbol(neighbour):
                    number = neighbour_number
                    cause = _unknown_symbol_message(neighbour)
                    break
            raise ValueError(f"{path}, line {number}: {cause}") from None
    foreign = _first_foreign_board(rest)
    if foreign is not None:
        number, _ = lines[foreign]
        raise ValueError(
            f"{path}, line {number}: this looks like a level in unknown symbols. Use only the "
            "symbols # @ + $ * . and the space. If the line is not part of a level, start it with "
            "; to make it a comment."
        )
    return levels


def _first_foreign_board(lines: list[str]) -> int | None:
    """Returns the index of the line that starts the first board in unknown symbols, or None.

    Such a board is a frame of one symbol, with several other symbols and no words inside.
    """
    stop = 0
    for wall, group in itertools.groupby(map(str.strip, lines), lambda line: line[:1]):
        rows = list(group)
        first = stop
        stop += len(rows)
        if wall and len(rows) > 2 and all(row.endswith(wall) for row in rows):
            inside = " ".join(rows).replace(wall, " ")
            closed = all(set(row) <= {wall, " "} for row in (rows[0], rows[-1]))
            if closed and len(set(inside)) > 2 and not re.search("[A-Z]?[a-z]{3}|[A-Z]{5}", inside):
                return first
    return None


def from_rows(rows: Sequence[str], origin: str) -> Level:
    """Returns the level with these rows, or raises a `ValueError` that names `origin`."""
    try:
        if isinstance(rows, str):
            raise _MalformedError(
                0, "the level is a single string. Give a level as a list of rows."
            )
        return _checked_level([row.translate(_ALIASES) for row in rows], origin)
    except _MalformedError as error:
        index, cause = error.args
        raise ValueError(f"{origin}, row {index + 1}: {cause}") from None


def _read_text(path: str | os.PathLike) -> str:
    """Returns a file's text, decoded as UTF-16, UTF-8 or Latin-1, without invisible marks."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Give a level file.") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over 16 MiB, the limit for a level file. Use a part of it.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError:  # Boards are ASCII, so only titles and comments can differ.
        text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    return re.sub("[\ufeff\u200b\x1a\f]", "", text)  # Joined or pasted files have them anywhere.


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    """Returns the lines with their numbers, from 1, whichever line endings the text has.

    If the text is double-spaced, the blank line after each line of text is dropped.
    """
    texts = [line.rstrip() for line in re.split(r"\r\r\n|\r\n|\r|\n", text)]
    lines = list(enumerate(texts, 1))
    is_double_spaced = not any(above and below for above, below in itertools.pairwise(texts))
    if is_double_spaced:
        texts_above = ["", *texts[:-1]]
        return [line for line, above in zip(lines, texts_above, strict=True) if not above]
    return lines


def _uncommented(lines: list[str]) -> list[str]:
    """Returns the lines with their comments blanked, because a long comment may quote a board."""
    texts = [re.split(r";|::", line, maxsplit=1)[0].rstrip() for line in lines]
    comment_start = None
    for i, line in enumerate(lines):
        if _COMMENT_START.match(line.strip()):
            comment_start = i
        elif comment_start is not None and _COMMENT_END.fullmatch(line.strip()):
            texts[comment_start:i] = [""] * (i - comment_start)
            comment_start = None
    return texts


def _is_row(text: str) -> bool:
    """Returns whether a line is part of a board, in plain or run-length form."""
    return "#" in text and bool(_ROW.fullmatch(text)) and not _NO_ROW.search(text)


def _board_spans(lines: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the index of each board's first line, and of the line after its last.

    Damaged boards count too.
    """

    def kind(line: str) -> str:
        if _is_row(line):
            return "rows" if "|" in line.removesuffix("|") else "row"
        return "damaged" if line.count("#") > 1 else "text"

    stop = 0
    for name, group in itertools.groupby(lines, kind):
        block = list(group)
        first = stop
        stop += len(block)
        if name == "damaged":
            text = "".join(block)
            if (len(block) > 2 or "|" in text) and re.search("[@+$*]", text):
                yield first, stop
        elif name == "rows":
            yield from _one_line_boards(lines, first, stop)
        elif name == "row":
            # Walls alone are a rule or a banner, unless they belong to a damaged row.
            nearly_rows = filter(_is_nearly_row, lines[max(first - 1, 0) : stop + 1])
            if re.search("[@+$*.pPbB]", "".join([*block, *nearly_rows])):
                yield first, stop


def _is_nearly_row(text: str) -> bool:
    """Returns whether a line has a player or a box, and at most two symbols that no row has."""
    return bool(re.search("[@+$*]", text)) and len(_FOREIGN.findall(text)) <= 2


def _one_line_boards(lines: list[str], first: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yields the spans of the boards in a block of run-length lines.

    Each line is a level if each has a player. Otherwise the lines are one level together.
    """
    if all(re.search("[@+pP]", line) for line in lines[first:stop]):
        yield from ((i, i + 1) for i in range(first, stop))
    else:
        yield first, stop


def _expand(line: str, row: int) -> list[str]:
    """Returns the rows of a line, in which `4#` is ####, `2(#-)` is #-#- and `|` ends a row.

    `row` is the index of the line's first row in its level, for errors.
    """
    line = line.translate(_ALIASES)
    if not re.search(r"[\d|()]", line):
        return [line]
    groups = [""]  # the text so far: outside all brackets, and then in each open bracket
    counts = []  # how often each open bracket repeats
    for digits, char in re.findall(r"(\d*)(\D)", line):
        count = int(digits[:6] or 1)
        if char == "(":
            groups.append("")
            counts.append(count)
            continue
        if char == ")" and not counts:
            raise _MalformedError(row, "a ) has no (. Balance the brackets.")
        if char == ")":
            text = groups.pop()
            count = counts.pop()
        else:
            text = char
        if len(groups[-1]) + len(text) * count > 2 * MAX_SIDE**2 or len(groups) > MAX_SIDE:
            raise _MalformedError(row, _TOO_LARGE)
        groups[-1] += text * count
    if counts:
        raise _MalformedError(row, "a ( has no ). Balance the brackets.")
    return groups[0].removesuffix("|").split("|")


def _has_stray_symbol(line: str) -> bool:
    """Returns whether a line has a wall at each end but is not a valid row."""
    return not _is_row(line) and bool(re.fullmatch(r"#.*#", line.strip()))


def _unknown_symbol_message(text: str) -> str:
    match = _FOREIGN.search(text)
    char = match[0] if match else text
    return f"{char!r} is not part of a level. Use # @ + $ * . and a space, - or _ for floor."


def _checked_level(rows: list[str], origin: str) -> Level:
    """Returns the level with these XSB rows, dedented, or raises a `_MalformedError`."""
    rows = [row.rstrip() for row in textwrap.dedent("\n".join(rows)).split("\n")]
    for i, row in enumerate(rows):
        if i >= MAX_SIDE or len(row) > MAX_SIDE:
            raise _MalformedError(i, _TOO_LARGE)
        unknown = re.search(r"[^#@+$*. ]", row)
        if unknown:
            raise _MalformedError(i, _unknown_symbol_message(unknown[0]))
    players: list[int] = []  # the row of each player
    for i, row in enumerate(rows):
        players += [i] * (row.count("@") + row.count("+"))
    if not players:
        raise _MalformedError(0, "the level has no player. Add one @, or + on a target.")
    if len(players) > 1:
        raise _MalformedError(
            players[1],
            "the level has a second player. Keep one, or separate the levels with a blank line.",
        )
    inside = _inside(rows)
    text = "".join(rows)
    boxes = sum(text.count(char) for char in "$*")
    targets = sum(text.count(char) for char in ".*+")
    if boxes != targets or not boxes:
        raise _MalformedError(
            0,
            f"the level has {boxes} box(es) and {targets} target(s). It needs as many boxes as "
            "targets, and at least one box.",
        )
    return Level(rows, inside, origin)


def _inside(rows: list[str]) -> int:
    """Returns the cells that no wall keeps the player from, in the form of `Level.inside`.

    It floods from the player, with the whole level as the bits of one integer. It raises a
    `_MalformedError` if the flood reaches the level's edge.
    """
    stride = MAX_SIDE + 1
    # "?" is outside the level. The text is reversed so that the first cell is the lowest bit.
    text = "".join(row.ljust(stride, "?") for row in rows)[::-1]

    def cells_with(chars: str) -> int:
        digits = {ord(char): "1" if char in chars else "0" for char in "#@+$*. ?"}
        return int(text.translate(digits), 2)

    walls = cells_with("#")
    region = cells_with("@+")
    cells = cells_with("#@+$*. ")
    enclosed = cells & (cells << 1) & (cells >> 1) & (cells << stride) & (cells >> stride)
    leaks = region & ~enclosed
    while not leaks:
        neighbours = (region << 1) | (region >> 1) | (region << stride) | (region >> stride)
        grown = (region | neighbours) & ~walls
        if grown == region:
            return region
        region = grown
        leaks = region & ~enclosed
    row, col = divmod(leaks.bit_length() - 1, stride)
    raise _MalformedError(row, f"the player can leave at column {col + 1}. Close the outer wall.")

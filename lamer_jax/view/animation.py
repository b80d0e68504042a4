"""Draws a trial as a GIF, with a panel for each attempt and a frame for each step."""

import io
import math
import os
import textwrap
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from lamer_jax.errors import LamerError, printable
from lamer_jax.view.boards import picture
from lamer_jax.view.step import Step

# These four are in pixels.
_BOARD_SIDE = 240
_GAP = 20
_LINE_HEIGHT = 17
_BOARD_TOP = _LINE_HEIGHT * 3 // 2

_LINE_CHARACTERS = 30  # as many as fit the width of a board
_CAPTION_LINES = 3
_PANELS_PER_ROW = 4
_MAX_STEPS = 512
_STEP_MS = 800
_END_MS = 3000


def check_path(path: str | os.PathLike) -> Path:
    """Returns `path` with `~` expanded. Raises unless it names a GIF in an existing folder."""
    file = Path(path).expanduser()
    if file.suffix.lower() != ".gif" or file.is_dir() or not file.parent.is_dir():
        raise LamerError(f"Cannot write {path}. Name a .gif file, in a folder that exists.")
    return file


def save(env: str, attempts: list[list[Step]], endings: list[str], path: str | os.PathLike) -> None:
    """Writes one trial's attempts in `env`, with how each has ended, as a looping GIF."""
    file = check_path(path)
    count = sum(map(len, attempts))
    if not 0 < count <= _MAX_STEPS:
        raise LamerError(
            f"A GIF holds 1 to {_MAX_STEPS} steps, and this trial has {count}. Choose another."
        )
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSansMono.ttf", 13)
    width = _BOARD_SIDE + _GAP
    height = _BOARD_SIDE + (2 + _CAPTION_LINES) * _LINE_HEIGHT + _GAP
    rows = math.ceil(len(attempts) / _PANELS_PER_ROW)
    columns = min(len(attempts), _PANELS_PER_ROW)
    canvas = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP // 2), "white")
    frames = []

    def add_frame(index: int, heading: str, board: str, caption: str) -> None:
        """Redraws the panel of attempt `index`, and records the canvas as a frame."""
        panel = Image.new("RGB", (width, height), "white")
        pen = ImageDraw.Draw(panel)

        def write(text: str, top: int, max_lines: int) -> None:
            for i, line in enumerate(_wrap(text, max_lines)):
                pen.text((0, top + i * _LINE_HEIGHT), line, "black", font)

        write(heading, 0, 1)
        pixels = picture(env, board)
        if pixels is None:
            write(board, _BOARD_TOP, _BOARD_SIDE // _LINE_HEIGHT)
        else:
            image = Image.fromarray(pixels)
            size = [_BOARD_SIDE * side // max(image.size) for side in image.size]
            panel.paste(image.resize((size[0], size[1]), Image.Resampling.BOX), (0, _BOARD_TOP))
        write(caption, _BOARD_SIDE + 2 * _LINE_HEIGHT, _CAPTION_LINES)
        row, column = divmod(index, _PANELS_PER_ROW)
        canvas.paste(panel, (_GAP + column * width, _GAP // 2 + row * height))
        frames.append(canvas.quantize(128))

    for index, steps in enumerate(attempts):
        turns = [step for step in steps if step.turn is not None]
        add_frame(index, f"Attempt {index + 1}", steps[0].before, "")
        for step in steps:
            # A reflection has no board, so it is shown under that of the attempt's last turn.
            shown = step if step.turn is not None else turns[-1]
            heading = f"Attempt {index + 1}, turn {shown.turn}"
            if shown is turns[-1]:
                heading += f": {endings[index]}"
            add_frame(index, heading, shown.after, step.reply)
    # The whole trial comes first, for viewers that show one frame only.
    *earlier, final = frames
    durations = [_END_MS] + [_STEP_MS] * len(earlier)
    content = io.BytesIO()
    final.save(content, "GIF", save_all=True, append_images=earlier, duration=durations, loop=0)
    file.write_bytes(content.getvalue())


def _wrap(text: str, max_lines: int) -> list[str]:
    """Wraps `text` into at most `max_lines` lines.

    A text that is too long loses its middle, because a reply's action stands at the end.
    """
    lines: list[str] = []
    for paragraph in printable(text).split("\n"):
        lines += textwrap.wrap(paragraph, _LINE_CHARACTERS) or [""]
    if len(lines) <= max_lines:
        return lines
    head = (max_lines - 1) // 3
    tail = max_lines - 1 - head
    return [*lines[:head], "…", *lines[len(lines) - tail :]]

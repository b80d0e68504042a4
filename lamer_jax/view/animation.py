"""A trial as a GIF: a column for each attempt, and a frame for each step."""

import io
import os
import textwrap
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from lamer_jax.errors import LamerError, printable
from lamer_jax.view.boards import picture
from lamer_jax.view.step import Step

_SIDE, _GAP, _LINE, _CHARACTERS = 240, 20, 17, 30  # a board's pixels, and the text that fits them
_CAPTION_LINES, _IN_A_ROW, _MAX_FRAMES = 3, 4, 512
_STEP_MS, _END_MS = 800, 3000


def check_path(path: str | os.PathLike) -> Path:
    file = Path(path).expanduser()
    if file.suffix.lower() != ".gif" or file.is_dir() or not file.parent.is_dir():
        raise LamerError(f"Cannot write {path}. Name a .gif file, in a folder that exists.")
    return file


def save(env: str, attempts: list[list[Step]], path: str | os.PathLike) -> None:
    file, count = check_path(path), sum(map(len, attempts))
    if not 0 < count <= _MAX_FRAMES:
        raise LamerError(
            f"A GIF holds 1 to {_MAX_FRAMES} steps, and this trial has {count}. Choose another."
        )
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSansMono.ttf", 13)
    width, height = _SIDE + _GAP, _SIDE + (2 + _CAPTION_LINES) * _LINE + _GAP
    rows = -(-len(attempts) // _IN_A_ROW)
    canvas = Image.new(
        "RGB", (min(len(attempts), _IN_A_ROW) * width + _GAP, rows * height + _GAP // 2), "white"
    )
    frames = []

    def show(place: int, heading: str, board: str, caption: str) -> None:
        panel = Image.new("RGB", (width, height), "white")
        pen = ImageDraw.Draw(panel)

        def write(text: str, top: int, lines: int) -> None:
            for i, line in enumerate(_wrapped(text, lines)):
                pen.text((0, top + i * _LINE), line, "black", font)

        write(heading, 0, 1)
        if (pixels := picture(env, board)) is None:
            write(board, _LINE * 3 // 2, _SIDE // _LINE)
        else:
            image = Image.fromarray(pixels)
            size = [_SIDE * side // max(image.size) for side in image.size]
            panel.paste(image.resize((size[0], size[1]), Image.Resampling.BOX), (0, _LINE * 3 // 2))
        write(caption, _SIDE + 2 * _LINE, _CAPTION_LINES)
        row, column = divmod(place, _IN_A_ROW)
        canvas.paste(panel, (_GAP + column * width, _GAP // 2 + row * height))
        frames.append(canvas.quantize(128))

    for place, steps in enumerate(attempts):
        turns = [step for step in steps if step.turn is not None]
        show(place, f"Attempt {place + 1}", steps[0].before, "")
        for step in steps:
            last = step if step.turn is not None else turns[-1]
            ending = ": won" if last.won else ": not won" * (last is turns[-1])
            show(place, f"Attempt {place + 1}, turn {last.turn}{ending}", last.after, step.reply)
    # The whole trial comes first, for viewers that show one frame only.
    times = [_END_MS, *[_STEP_MS] * (len(frames) - 1)]
    content = io.BytesIO()
    frames[-1].save(
        content, "GIF", save_all=True, append_images=frames[:-1], duration=times, loop=0
    )
    file.write_bytes(content.getvalue())


def _wrapped(text: str, most: int) -> list[str]:
    """A text that is too long loses its middle: an action stands at the end."""
    parts = printable(text).split("\n")
    lines = [line for part in parts for line in textwrap.wrap(part, _CHARACTERS) or [""]]
    head = (most - 1) // 3
    return (
        lines
        if len(lines) <= most
        else [*lines[:head], "…", *lines[len(lines) - most + head + 1 :]]
    )

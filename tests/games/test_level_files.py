"""Level files as people save them, and runs on them."""

import itertools
import json
import random
import re

import jax
import pytest

from envs_jax import SokobanLevels
from envs_jax.sokoban import files, read_levels
from lamer_jax.cli.main import main

ONE = ["#####", "#@$.#", "#####"]
TWO = ["  ####", "###  #", "#+$  #", "# * ##", "#   #", "#####"]
THREE = ["######", "#    #", "# $$ #", "#.@ .#", "######"]
LEVELS = [ONE, TWO, THREE]
CLEAN = "\n\n".join(map("\n".join, LEVELS)) + "\n"


def run_length(rows):
    runs = itertools.groupby("|".join(rows).replace(" ", "-"))
    return "".join(f"{n if (n := len(list(run))) > 1 else ''}{char}" for char, run in runs)


def test_every_way_to_save_a_file_gives_the_same_levels(tmp_path):
    rng, path = random.Random(0), tmp_path / "levels.sok"
    between = ["", "; 12", ":: Café #1", "Level #3", "Title: No. 2 (easy)", "Author: P. B.", "7"]
    between += ["Solution", "rRuulDD", "3r2(Ul)", "'A *good* one'", "Comment:\n#@$.#\nComment-End:"]
    between += ["Comment:", "Comment: old\n#@$.#\nComment-End:", "\n########\n", "\n#\n", "# 2."]
    between += ["\n##########\n# My set #\n##########\n", "; #@$.#|#@$x#", "\f"]
    for _ in range(300):
        lines = rng.choices(between, k=rng.randrange(3))
        for rows in LEVELS:
            indent, floor = rng.choice(["", "  ", "\t"]), rng.choice(" -_")
            drawn = [indent + row.replace(" ", floor) + rng.choice(["", "  "]) for row in rows]
            lines += [run_length(rows)] if rng.random() < 0.2 else drawn
            lines += rng.choices(between, k=rng.randrange(1, 4))
        text = rng.choice(["\n", "\r\n", "\r"]).join("\n".join(lines).split("\n"))
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        assert read_levels(path) == LEVELS, text


@pytest.mark.parametrize(
    ("rows", "line", "cause"),
    [
        (["#####", "# $.#", "#####"], 5, "no player"),
        (["#####", "#@$.#", "#@  #", "#####"], 7, "second player"),
        (["######", "#@$$.#", "######"], 5, r"2 box\(es\) and 1 target"),
        (["####", "#@ #", "####"], 5, r"0 box\(es\)"),
        (["#####", "#@$.#", "## ##"], 7, "can leave at column 3"),
        (["#####", "#@$.#", "# x #", "#####"], 7, "'x' is not part of a level"),
        (["#####", "#@$o#", "#####"], 6, "'o' is not part of a level"),
        (["#####", "#@$.#", "#1  #", "#####"], 7, "'1' is not part of a level"),
        (['"#####",', '"#@$.#",', '"#####",'], 5, "'\"' is not part of a level"),
        (["5#|#@$.#|5#", "6#|#@-$o#|6#", "5#|#@$.#|5#"], 6, "'o' is not part of a level"),
        (["Level 2: 6#|#@-$.#|6#"], 5, "'L' is not part of a level"),
        (["6#|#@-$.#|6"], 5, "'6' is not part of a level"),
        (["6#|#@0-$.#|6#"], 5, "'0' is not part of a level"),
        (["5#|#@$.#|2(#"], 5, r"a \( has no \)"),
        (["99999999#|#@$.#|5#"], 5, "over 64 cells"),
        (["#" * 65, "#@$.#", "#####"], 5, "over 64 cells"),
        (["####", "#@*#", "####"], 5, "solved already"),
        (["#####", "#.@$#", "#####"], 5, "box in a corner"),
        (["######", "#.@$ #", "######"], 5, "no solution"),
        (["########", "#@$.#$.#", "########"], 5, "walled off"),
    ],
)
def test_a_bad_level_is_reported_with_its_file_line_and_cause(tmp_path, rows, line, cause):
    path = tmp_path / "bad.xsb"
    path.write_text("\n".join([*ONE, "", *rows]))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}, line {line}: .*{cause}"):
        SokobanLevels(path)


def test_a_file_that_is_missing_empty_or_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 500)
    (tmp_path / "empty").write_text("Title: none\n")
    (tmp_path / "large").write_text(CLEAN * 9)
    for name, message in {"none": "Cannot read", "empty": "no level", "large": "limit"}.items():
        with pytest.raises(ValueError, match=message):
            read_levels(tmp_path / name)


def test_a_wrong_character_anywhere_is_reported_or_loses_no_level(tmp_path):
    path, text, refused = tmp_path / "levels.txt", CLEAN + run_length(TWO), []
    for i, char in itertools.product(range(len(text)), [*"#@$.*+ \n\t|()19x\0é", ""]):
        path.write_text(text[:i] + char + text[i + 1 :], "utf-8")
        try:
            players = [len(re.findall("[@+]", "".join(rows))) for rows in read_levels(path)]
        except ValueError as error:
            refused.append(str(error))
        else:
            assert players == [1] * 4, path.read_text()
    assert len(refused) > 1000
    assert all(re.match(rf"{re.escape(str(path))}, line \d+: ", message) for message in refused)


def test_a_short_list_fills_each_split_that_it_can():
    game = SokobanLevels([*LEVELS, ONE])
    splits = [game.indices(split).tolist() for split in ("train", "validation", "test")]
    assert sorted(splits) == [[0, 3], [1], [2]]
    with pytest.raises(ValueError, match="too few different levels to hold out a test split"):
        SokobanLevels([ONE]).reset(jax.random.key(0), "test")


@pytest.mark.slow
def test_a_run_on_a_file_notices_when_the_file_changes(tmp_path, capsys):
    (tmp_path / "levels.xsb").write_text(CLEAN)
    (tmp_path / "run.yaml").write_text(
        "extends: sokoban_tiny\nenv.levels: levels.xsb\ntrain: {steps: 1, tasks: 2}\n"
        "eval: {tasks: 8}\nrollout.lanes: 4\ntrial.attempts: 1\nenv.moves_per_turn: 1\n"
    )
    workdir = f"--workdir={tmp_path / 'run'}"
    command = ["train", f"--config={tmp_path / 'run.yaml'}", workdir]
    assert main(command) == 0
    assert "3 level(s) on 6x6 cells; 1 train, 1 validation, 1 test" in capsys.readouterr().err

    large = tmp_path / "large.xsb"
    large.write_text("10#|#@7-#|#-$-$-$$-#|" + "#8-#|" * 5 + "#4.4-#|10#")
    assert main(["eval", workdir, f"--config.env.levels={large}", "--config.eval.split=all"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["step"] == 1 and "too large for the exact dead-end test" in err

    (tmp_path / "levels.xsb").write_bytes(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"))
    assert main(command) == 0
    (tmp_path / "levels.xsb").write_text(CLEAN.replace("#.@ .#", "#. @.#"))
    assert main([*command, "--config.train.steps=2"]) == 2
    assert "holds other levels" in capsys.readouterr().err


TWO_LEVELS = [["######", "#@ $.#", "#    #", "######"], [" ####", "##  #", "#@$.#", "#####"]]


def slc(declared="UTF-8", levels=TWO_LEVELS):
    lines = [f'<?xml version="1.0" encoding="{declared}"?>', "<SokobanLevels>"]
    lines += ["<Title>Café &amp; #1</Title>", '<LevelCollection Copyright="Me">']
    for rows in levels:
        lines += ['<Level Id="a">', *(f"  <L>{row}</L>" for row in rows), "</Level>"]
    return "\r\n".join([*lines, "</LevelCollection>", "</SokobanLevels>", ""])


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [("UTF-8", "utf-8-sig"), ("ISO-8859-1", "latin-1"), ("UTF-16", "utf-16")],
)
def test_a_collection_in_xml(tmp_path, declared, encoding):
    (tmp_path / "a.slc").write_bytes(slc(declared).encode(encoding))
    assert read_levels(tmp_path / "a.slc") == TWO_LEVELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (slc()[:-30], "not well-formed XML.*line"),
        (
            slc(levels=[TWO_LEVELS[0], ["#####", "#@X.#", "#####"]]),
            "level 2, row 2: 'X' is not part",
        ),
        (slc(levels=[]), "holds no level"),
        (slc().replace("<Sok", '<!DOCTYPE a [<!ENTITY a "b">]><Sok'), "defines entities"),
    ],
)
def test_bad_xml_is_named(tmp_path, text, message):
    (tmp_path / "a.slc").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        read_levels(tmp_path / "a.slc")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("middle", "warns"),
    [
        ("######\n#A XO#\n######", True),
        ("######\n#A XO#\n#    #\n######", True),
        ("WWWWWW\nWP BTW\nWWWWWW", True),
        ("111111\n120341\n111111", True),
        ("##########\n# Part B #\n##########", False),
        ("**********\n* Easy 2 *\n**********", False),
    ],
)
def test_a_level_in_unknown_symbols_is_not_dropped_in_silence(tmp_path, middle, warns):
    first, second = map("\n".join, TWO_LEVELS)
    (path := tmp_path / "a.xsb").write_text(f"{first}\n\n{middle}\n\n{second}\n")
    if not warns:
        assert read_levels(path) == TWO_LEVELS
        return
    with pytest.raises(ValueError, match="line 6: this looks like a level in unknown symbols"):
        read_levels(path)

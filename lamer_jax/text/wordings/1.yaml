# The texts of `prompt.version: 1`, which the runs of releases up to 0.2.0 were trained with.
# Stored runs depend on every character of this file. `text/wording.py` describes its form.
symbols:
  always:
    rules: "start:"
    earlier_attempt: "\nearlier:"
    remark: "\nremark:"
    this_attempt: "\nnow:"
    act: "\nact:"
    reflect: "\nreflect:"

english:
  always:
    earlier_attempt: "Attempt {n}, which failed:\n"
    remark: "Your remark after attempt {n}:\n"
    remark_end: "\n"
    this_attempt: "This attempt, from the board at the start:\n"
    no_turns: "No turns yet.\n"
    turn: "Turn {n}:"
    act: Reply only with $action
    reflect: This attempt failed. Reply only with a short new plan, as <remark>plan</remark>

  with reasoning:
    act: Think step by step, then end with $action
    reflect: >-
      This attempt failed. Work out what went wrong, then end with a short new plan, as
      <remark>plan</remark>

  minesweeper:
    rules: "\
      You are playing MineSweeper on a board of $size rows and $size columns that hides $mines. \
      Open every safe cell to win. Opening a mine ends the attempt.\n\n\
      How to read the board:\n\
      ? is a closed cell.\n\
      . is an open cell with no mine among its 8 neighbours.\n\
      A digit is an open cell with that many mines among its 8 neighbours.\n\
      * is a mine that you opened.\n\n\
      Each turn you open one closed cell, written (row, column). The top left cell is (1, 1) and \
      the bottom right is ($size, $size). A cell with no mine next to it opens its neighbours too. \
      An attempt has at most $turns. If it fails, you may get another on the same board, with the \
      mines in the same places.\n\n\
      The board at the start:\n"
    action: the cell to open, as <action>(row, column)</action>

  sokoban:
    rules: "\
      You are playing Sokoban. Push every box onto a target to win.\n\n\
      How to read the board:\n\
      # is a wall.\n_ is floor.\nO is a target.\nX is a box.\n√ is a box on a target.\n\
      P is you.\nS is you on a target.\n\n\
      A move is up, down, left or right. Walking into a box pushes it one cell, unless a wall or \
      another box is behind it. You cannot pull. Each turn you make $per_turn. An attempt has at \
      most $turns and $moves, and ends at once if $when_stuck. If it fails, you may get another \
      from the same start.\n\n\
      The board at the start:\n"
    per_turn: 1 to $count moves, with commas between them
    when_stuck: a box is stuck off a target
    dead_end: ", a dead end\n"
    action: your moves, as <action>$example</action>
  sokoban with one move:
    per_turn: 1 move
    action: your move, as <action>$example</action>
  sokoban with the exact test:
    when_stuck: it can never be won

  probe:
    rules: "$game If an attempt fails you may get another, and the prize stays where it is.\n"
    this_attempt: "This attempt:\n"
  signpost:
    game: >-
      A prize is behind one of $doors doors. In an attempt you either open one door, or read the
      sign, which names $named.
    named: the right one
    action: a door or the sign, as <action>sign</action>
  sign that names several:
    named: $sign_doors doors, one of which is right
  lockers:
    game: >-
      A prize is in one of nine lockers. A locker is named by its row and column, like B3. In an
      attempt you either open one, or ask for the prize's row, or ask for its column.
    action: a locker, row or column, as <action>row</action>
  maze:
    game: >-
      A prize lies behind three forks, and you take one way at each. In place of the first you can
      go to the cellar, and there search the desk or the barrel. One of them has a map of the way,
      but the attempt ends there.
    action: where to go, as <action>cellar</action>

  own rules:
    rules: "The start:\n"
    this_attempt: "This attempt, from the start:\n"
    feedback: "Feedback on attempt {n}:\n"
  own rules that are given:
    rules: "$own_rules\n\nThe start:\n"
  named actions:
    action: one of $names, as <action>$first_name</action>
  text actions:
    action: one action, as <action>$format</action>

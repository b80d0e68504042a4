# The texts of `prompt.version: 2`. `text/wording.py` describes the form of this file.
# Stored runs depend on it, so a change of a text belongs in a new version.
symbols:
  always:
    rules: "start:"
    earlier_attempt: "\nearlier:"
    remark: "\nremark:"
    no_remark: "\nremark:"
    this_attempt: "\nnow:"
    act: "\nact:"
    reflect: "\nreflect:"
  with a rule of the user's:  # The built-in rules show an attempt's end by their own symbols.
    lost: " lost"
  after wins:
    won: " won"
  without wins:
    won: ""
    lost: ""
    turn_reward: " reward={reward}"

english:
  always:
    start: the board at the start
    opening: "The board at the start:\n"
    review: "\
      Your task now is to review a past attempt, find its mistakes, and make a better plan that \
      begins from $start.\n"
    earlier_attempt: "Attempt {n}:\n"
    earlier_start: "That attempt had this start:\n"
    lost: "Attempt {n} failed.\n"
    remark: "Your remark after attempt {n}:\n"
    remark_end: "\n"
    attempt_number: "You are now in attempt {n}.\n"
    restart: "Play begins again from $start.\n"
    this_attempt: "The turns of this attempt:\n"
    no_turns: "No turns yet.\n"
    turn: "Turn {n}:"
    hint: ""
    act: Reply only with $action, between the tags <action> and </action>.
    lesson: what went wrong
    on_the_note: ""
    reflect: >-
      ${on_the_note}Reply only with a short new plan that names specific actions, between the tags
      <remark> and </remark>.

  with reasoning:
    act: First reason step by step. ${hint}Then give $action, between the tags <action> and </action>.
    reflect: >-
      ${on_the_note}First reason step by step about $lesson. Then make a short new plan that names
      specific actions. End with your reflection and that plan, between the tags <remark> and
      </remark>.

  with a note:
    remark: "Your note:\n"
    on_the_note: "Your remark will replace your note, so repeat what you still need. "

  after wins:
    review: "Your task now is to review a past attempt, and make a plan for the next one.\n"
    won: "Attempt {n} was won.\n"
    lesson: what this attempt has shown

  without wins:
    won: ""
    lost: "Attempt {n} earned a total reward of {reward}.\n"
    turn_reward: "Reward: {reward}\n"

  minesweeper:
    rules: "\
      You are an expert player of MineSweeper. The board has $size rows and $size columns, and \
      hides $mines. Rows and columns count from 1, and the top left cell is (1, 1).\n\n\
      How to read the board:\n\
      ? is a closed cell.\n\
      . is a blank cell: it is open, and has no mine among its 8 neighbours.\n\
      A digit is an open cell with that many mines among its 8 neighbours.\n\
      * is a mine that you opened.\n\n\
      Your goal is to open every cell that holds no mine. Use the digits to infer where the mines \
      are.\n\n\
      In each turn you open one closed cell. A blank cell opens its neighbours too. A cell with a \
      digit opens alone. A mine ends the attempt, and you lose. An attempt has at most $turns.\n"
    hint: "Look at the digits, and work out which closed cells are safe and which hold mines. "
    action: the cell to open, as its row and column in round brackets with a comma between them

  sokoban:
    rules: "\
      You are an expert player of Sokoban.\n\n\
      How to read the board:\n\
      # is a wall.\n_ is floor.\nO is a target.\nX is a box.\n√ is a box on a target.\n\
      P is you.\nS is you on a target.\n\n\
      Your goal is to push every box onto a target.\n\n\
      The four moves are up, down, left and right. Walking into a box pushes it one cell. You can \
      push only one box at a time, and you cannot pull a box. A wall blocks you, and a wall or \
      another box blocks a box. Do not push a box into a corner or against a wall, where it can \
      get stuck. An attempt has at most $turns and $moves, and ends at once if $when_stuck.\n"
    when_stuck: a box is stuck off a target
    dead_end: "\nThese moves have led to a dead end.\n"
    hint: "Look at where you, the boxes and the targets are, and plan how to push without getting stuck. "
    action: exactly $count moves, separated by commas
  sokoban with one move:
    dead_end: "\nThis move has led to a dead end.\n"
    action: exactly 1 move
  sokoban with the exact test:
    when_stuck: it can never be won

  probe:
    rules: "$game If an attempt fails you may get another, and the prize stays where it is.\n"
    start: the start
    opening: ""
  signpost:
    game: >-
      A prize is behind one of $doors doors. In an attempt you either open one door, or read the
      sign, which names $named.
    named: the right one
    action: a door's colour or the word sign
  sign that names several:
    named: $sign_doors doors, one of which is right
  lockers:
    game: >-
      A prize is in one of nine lockers. A locker is named by its row and column, like B3. In an
      attempt you either open one, or ask for the prize's row, or ask for its column.
    action: a locker's name, the word row or the word column
  maze:
    game: >-
      A prize lies behind three forks, and you take one way at each. In place of the first you can
      go to the cellar, and there search the desk or the barrel. One of them has a map of the way,
      but the attempt ends there.
    action: where to go, in one word

  own rules:
    start: the start
    opening: "The start:\n"
    feedback: "Feedback on attempt {n}:\n"
  own rules that are given:
    rules: "$own_rules\n"
  named actions:
    action: one of $names
  text actions:
    action: one action ($format)

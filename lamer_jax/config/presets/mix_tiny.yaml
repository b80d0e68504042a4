# One tiny model from scratch on both MineSweeper and Sokoban, for a CPU.
# Each game gets as many steps as it has in minesweeper_tiny or sokoban_tiny.
extends: minesweeper_tiny
optim: {decay_steps: 1000}
train:
  steps: 1000
  mix:
    - name: minesweeper
      weight: 2
      env: {name: minesweeper, size: 5, mines: 3}
    - name: sokoban
      weight: 3
      env: {name: sokoban, size: 6, boxes: 2, moves_per_turn: 3}
eval: {every: 250}

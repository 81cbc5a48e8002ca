"""Two ways to show a board: as a grid, or as directions from the player."""

from itertools import product

from claw.envs.grid import Cell, directions
from claw.envs.sokoban.board import Board

LEGEND = "# wall, _ floor, P you, X box, O target, √ box on a target, S you on a target"


def cells(board: Board) -> list[str]:
    rows = [["#"] * board.shape[1] for _ in range(board.shape[0])]
    for some, symbols in ((board.floor, "_O"), (board.boxes, "X√"), ([board.player], "PS")):
        for cell in some:
            rows[cell[0]][cell[1]] = symbols[cell in board.targets]
    return list(map("".join, rows))


def relative(board: Board) -> str:
    """Such as "Target 1 up of box. Box 1 up 2 left". The outer walls are not shown.

    What varies most comes last, so that boards share as many tokens as they can.
    """
    return ". ".join(f"{thing} {directions(offset)}{origin}" for thing, offset, origin in reversed(layout(board)))


def layout(board: Board) -> list[tuple[str, Cell, str]]:
    """All that the relative view shows. A lone target is placed from its box, and the rest from the player."""
    walls = set(product(*(range(1, side - 1) for side in board.shape))) - board.floor
    anchor, origin = (min(board.boxes), " of box") if len(board.boxes) == 1 else (board.player, "")
    kinds = (
        ("Box", board.boxes, board.player, ""),
        ("Target", board.targets, anchor, origin),
        ("Wall", walls, board.player, ""),
    )
    return [
        (thing, (row - start[0], column - start[1]), words)
        for thing, cells, start, words in kinds
        for row, column in sorted(cells)
    ]

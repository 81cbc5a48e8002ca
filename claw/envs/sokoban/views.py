"""Two ways to show a board: as a grid, or as directions from the player."""

from functools import lru_cache
from itertools import product

from claw.envs.grid import Cell, directions
from claw.envs.sokoban.board import Board

LEGEND = "# wall, _ floor, P you, X box, O target, √ box on a target, S you on a target"


def cells(board: Board) -> list[str]:
    rows = list(_room(board.shape, board.floor, board.targets))
    for (row, column), symbols in [*((box, "X√") for box in board.boxes), (board.player, "PS")]:
        rows[row] = rows[row][:column] + symbols[(row, column) in board.targets] + rows[row][column + 1 :]
    return rows


@lru_cache(maxsize=32_768)
def _room(shape: Cell, floor: frozenset[Cell], targets: frozenset[Cell]) -> tuple[str, ...]:
    rows = ([(row, column) for column in range(shape[1])] for row in range(shape[0]))
    return tuple("".join("_O"[cell in targets] if cell in floor else "#" for cell in row) for row in rows)


def relative(board: Board) -> str:
    """Returns text such as "Target 1 up of box. Box 1 up 2 left". The outer walls are not shown.

    What varies most comes last, so that prompts share as long a prefix as they can.
    """
    return ". ".join(f"{thing} {directions(offset)}{origin}" for thing, offset, origin in reversed(layout(board)))


def layout(board: Board) -> list[tuple[str, Cell, str]]:
    """Lists what the relative view shows. A single target is located from its box, and the rest from the player."""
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

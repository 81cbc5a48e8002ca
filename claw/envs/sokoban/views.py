"""Two ways to show a board: as a grid, or as directions from the player."""

from claw.envs.sokoban.board import Board, Cell

LEGEND = "# wall, _ floor, P you, X box, O target, √ box on a target, S you on a target"


def grid(board: Board) -> str:
    """A space between cells makes each its own token."""
    cells = range(board.size)
    return "\n".join(" ".join(_symbol(board, (row, column)) for column in cells) for row in cells)


def _symbol(board: Board, cell: Cell) -> str:
    plain, on_target = "PS" if cell == board.player else "X√" if cell in board.boxes else "_O"
    return "#" if cell not in board.floor else on_target if cell in board.targets else plain


def relative(board: Board) -> str:
    """Such as "Target 1 up of box. Box 1 up 2 left". The outer walls are not shown.

    What varies most comes last, so that boards share as many tokens as they can.
    """
    return ". ".join(f"{thing} {_directions(offset)}{origin}" for thing, offset, origin in reversed(layout(board)))


def layout(board: Board) -> list[tuple[str, Cell, str]]:
    """All that the relative view shows. A lone target is placed from its box, and the rest from the player."""
    inside = range(1, board.size - 1)
    walls = {(row, column) for row in inside for column in inside} - board.floor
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


def _directions(offset: Cell) -> str:
    parts = zip(offset, (("up", "down"), ("left", "right")), strict=True)
    return " ".join(f"{abs(steps)} {names[steps > 0]}" for steps, names in parts if steps) or "0 steps"

"""Seeded puzzles, found by playing backwards from the solved board."""

import random
from contextlib import suppress

from claw.envs.sokoban.board import Board
from claw.envs.sokoban.solver import TooHardError, solve

ATTEMPTS = 200
BEAM = 200  # boards kept at each distance; small rooms have fewer, and so are searched in full
CHECKS = 10  # boards tried in a room before the next is drawn


def generate(seed: int, size: int, boxes: int, inner_walls: int, min_moves: int, max_moves: int) -> Board:
    """A board whose shortest solution has between `min_moves` and `max_moves` moves."""
    rng = random.Random(seed)
    inside = [(row, column) for row in range(1, size - 1) for column in range(1, size - 1)]
    for _ in range(ATTEMPTS):
        floor = rng.sample(inside, len(inside) - inner_walls)
        room, targets = frozenset(floor), frozenset(floor[:boxes])
        solved = [Board(size, room, targets, targets, player) for player in floor[boxes:]]
        found = [board for layer in _backwards(solved, max_moves, rng)[min_moves - 1 :] for board in layer]
        for board in rng.sample(found, min(CHECKS, len(found))):
            # The beam may have missed a shorter way.
            with suppress(TooHardError):
                if not board.placed and len(solve(board) or ()) >= min_moves:
                    return board
    raise ValueError(
        f"no {size}x{size} board with {boxes} box(es) and a solution of {min_moves} to {max_moves} moves was found. "
        "Change size, boxes, inner_walls, min_moves or max_moves."
    )


def _backwards(solved: list[Board], depth: int, rng: random.Random) -> list[list[Board]]:
    """Item i holds boards that i + 1 moves can solve."""
    seen, layers = set(solved), [solved]
    while len(layers) <= depth and layers[-1]:
        earlier = dict.fromkeys(before for board in layers[-1] for before in board.predecessors())
        layer = [board for board in earlier if board not in seen]
        seen.update(layer)
        if len(layer) > BEAM:
            rng.shuffle(layer)
            layer = sorted(layer, key=lambda board: board.placed)[:BEAM]
        layers.append(layer)
    return layers[1:]

"""Finding a contestant's best setting."""

from collections.abc import Callable


def climb(cost: Callable[[float], float], start: float, least: float = 0) -> dict[float, float]:
    """Doubles, or else halves, until the cost rises. Returns the cost of each value tried."""
    costs = {start: cost(start)}
    for factor in (2, 0.5):
        while (best := min(costs, key=costs.__getitem__)) * factor not in costs:
            if (value := best * factor) < least:
                break
            costs[value] = cost(value)
    return costs

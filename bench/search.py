"""Finding a contestant's best setting."""

from collections.abc import Callable, Mapping


def cheapest(costs: Mapping[float, float]) -> float:
    return min(costs, key=lambda value: costs[value])


def climb(cost: Callable[[float], float], start: float, least: float = 0) -> dict[float, float]:
    """Doubles, or else halves, until the cost rises. Returns the cost of each value tried."""
    costs = {start: cost(start)}
    for factor in (2, 0.5):
        value = cheapest(costs) * factor
        while value not in costs and value >= least:
            costs[value] = cost(value)
            value = cheapest(costs) * factor
    return costs

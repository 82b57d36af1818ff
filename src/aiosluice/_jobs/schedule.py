"""When to poll: learn how long jobs take, then spend the polls we can afford where they pay most.

A poll tells only that a job ended since the one before. The durations are estimated from those
intervals, and the plan is the set of ages that keeps a slot idle least for its number of polls.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import deque
from itertools import accumulate

AGES = [0.01 * 1.04**step for step in range(430)]  # 10 ms to two days
POINTS = 24  # the ages that a plan chooses from: quantiles of the durations
RECENCY = 0.97
LONGEST_GAP = 5  # in even gaps: so that a change in durations is noticed


class Schedule:
    def __init__(self) -> None:
        self._ends: deque[tuple[int, int]] = deque(maxlen=80)  # ranges in AGES, newest first
        self._points: list[float] = []
        self._plan: list[float] = []
        self._planned_for = 0.0

    def ended(self, after: float, by: float) -> None:
        """A job was still active at one age, and over by the other."""
        top = min(bisect_left(AGES, by), len(AGES) - 1)
        self._ends.appendleft((min(bisect_right(AGES, max(after, by / 3)), top), top + 1))
        self._points, self._planned_for = [], 0

    def next_poll(self, age: float, gap: float, chance: float) -> float:
        """The age at which to poll a job last seen active at `age`.

        `gap` is the time between requests that each job can afford. `chance`, from 0 to 1 and
        fixed for the job, spreads the polls of different jobs so that each teaches something new.
        """
        if not self._ends:
            return age + min(max(gap, age / 4), LONGEST_GAP * gap) * (0.9 + 1.2 * chance)
        if abs(self._planned_for - gap) > 0.03 * gap:
            self._points = self._points or self._quantiles()
            self._plan, self._planned_for = self._affordable(gap), gap
        stretch = 0.96 + 0.08 * chance
        planned = (
            point * stretch
            for point in self._plan
            if point * stretch > age + min(0.3 * gap, 0.1 * age)
        )
        overdue = age + max(0.1 * age, (age - self._plan[-1]) / 2, 0.6 * gap)
        return min(next(planned, overdue), age + LONGEST_GAP * gap)

    def _quantiles(self) -> list[float]:
        """Share each job out over its interval by what the others show; smooth; repeat."""
        first = max(0, min(low for low, _ in self._ends) - 4)
        size = min(len(AGES), max(high for _, high in self._ends) + 4) - first
        mass = [1.0] * size
        for _ in range(10):
            below, steps = [0.0, *accumulate(mass)], [0.0] * (size + 1)
            for rank, (low, high) in enumerate(self._ends):
                weight = RECENCY**rank / (below[high - first] - below[low - first] + 1e-12)
                steps[low - first] += weight
                steps[high - first] -= weight
            sharp = [
                0.0,
                *(m * max(0, s) for m, s in zip(mass, accumulate(steps), strict=False)),
                0.0,
            ]
            mass = [(sharp[i] + sharp[i + 2]) / 4 + sharp[i + 1] / 2 for i in range(size)]
        below = list(accumulate(mass))
        marks = (0.99 * below[-1] * (point + 1) / POINTS for point in range(POINTS))
        return [AGES[first + bisect_left(below, mark)] for mark in marks]

    def _affordable(self, gap: float) -> list[float]:
        """Raise the price of a poll until a job's requests fit in its time."""
        mean = sum(self._points) / POINTS
        cheap, dear = 0.003 * mean, 4 * mean
        for _ in range(8):
            price = (cheap * dear) ** 0.5
            _, polls, cycle = self._best(price)
            cheap, dear = (cheap, price) if (1 + polls) * gap <= cycle else (price, dear)
        return self._best(dear)[0]

    def _best(self, price: float) -> tuple[list[float], float, float]:
        """The plan of least cost, with its mean polls and the mean age at which a slot is freed."""
        points, cost, then = self._points, [0.0] * (POINTS + 1), [POINTS] * POINTS
        for done in reversed(range(POINTS)):
            options = range(done + 1, POINTS + 1)
            best, then[done] = min((points[to - 1] * (to - done) + cost[to], to) for to in options)
            cost[done] = best + price * (POINTS - done)
        plan, polls, cycle, done = [], 0.0, 0.0, 0
        while done < POINTS:
            plan.append(points[then[done] - 1])
            polls += 1 - done / POINTS
            cycle += plan[-1] * (then[done] - done) / POINTS
            done = then[done]
        return plan, polls, cycle

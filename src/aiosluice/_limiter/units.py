"""A limiter's units. A call's amounts are a list with one place for each, requests first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .._core.limits import Limit, Rate, check_number

ONE = 1.0  # `requests` when the caller gave none, told from an explicit 1 by identity
_REQUIRED = -1.0  # stands in the defaults for a unit that every call must give


class Units:
    def __init__(self, budget: str, limits: Sequence[Limit], also_counted: Sequence[str]) -> None:
        names = dict.fromkeys(["requests", *(limit.unit for limit in limits), *also_counted])
        self.places = {unit: place for place, unit in enumerate(names)}
        self._budget = budget
        self._counted = {*also_counted, *(limit.unit for limit in limits)}
        self._tokens = self.places.get("tokens")
        self.follow(limits)

    def follow(self, limits: Sequence[Limit]) -> None:
        """Take the defaults of these limits. Calls under way have no place for a new unit."""
        for limit in limits:
            if limit.unit not in self.places:
                raise ValueError(
                    f"{self._budget} does not count {limit.unit!r}, and cannot begin to while it "
                    "runs: give it a limit in that unit from the start"
                )
        self._counted.update(limit.unit for limit in limits)
        self.defaults = [_default(unit, limits) for unit in self.places]
        self.all_have_defaults = _REQUIRED not in self.defaults

    def given(
        self,
        base: Sequence[float],
        requests: float | None,
        tokens: float | None,
        cost: Mapping[str, float] | None,
    ) -> list[float]:
        """`base`, with the amounts that the user gave in place of its own."""
        amounts = [*base]
        if tokens is not None:
            if type(tokens) is int and tokens >= 0 and self._tokens:
                amounts[self._tokens] = tokens + 0.0  # sums of one type are faster
            else:
                self._set(amounts, "tokens", tokens)
        if (
            requests is not ONE
            and requests is not None
            and (requests != 1 or "requests" in self._counted)
        ):
            self._set(amounts, "requests", requests)
        if cost:
            if not isinstance(cost, Mapping):
                raise TypeError(f"cost must map units to amounts, as in {{'points': 3}}: {cost!r}")
            for unit, amount in cost.items():
                self._set(amounts, unit, amount)
        return amounts

    def overlay(self, base: Sequence[float], amounts: Mapping[str, float]) -> list[float]:
        """As `given`, for our own figures: unchecked, and left out if nothing counts them."""
        result, places = [*base], self.places
        for unit in amounts:
            if unit in places:
                result[places[unit]] = amounts[unit] + 0.0
        return result

    def require_all(self, amounts: Sequence[float]) -> None:
        """Raise if a unit that has no default was left out."""
        if _REQUIRED in amounts:
            unit = list(self.places)[amounts.index(_REQUIRED)]
            how = "tokens=" if unit == "tokens" else f"cost={{{unit!r}: ...}}"
            raise ValueError(
                f"{self._budget} counts {unit!r}: give {how}, or a default to its Rate"
            )

    def by_name(self, amounts: Sequence[float]) -> dict[str, float]:
        return dict(zip(self.places, amounts, strict=False))

    def _set(self, amounts: list[float], unit: str, amount: float) -> None:
        if unit not in self._counted:
            counted = ", ".join(sorted(self._counted)) or "nothing"
            raise ValueError(f"no limit counts {unit!r}; {self._budget} counts {counted}")
        check_number(unit, amount)
        amounts[self.places[unit]] = float(amount)


def _default(unit: str, limits: Sequence[Limit]) -> float:
    rates = [limit for limit in limits if isinstance(limit, Rate) and limit.unit == unit]
    unset = ONE if unit == "requests" else _REQUIRED if rates else 0.0
    return max((float(r.default) for r in rates if r.default is not None), default=unset)

"""Random calls, settlements and cancellations, checked against a model that keeps a plain list."""

import asyncio
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st
from support import now, run_virtual

from aiosluice import Limiter, Rate, Slots, WaitTooLong

LIMITS = [
    Rate(4, per=10, scope=("key",)),
    Rate(100, per=10, unit="tokens", scope=("model",)),
    Rate(12, per=45, scope=()),
    Slots(2, unit="jobs", scope=()),
]

calls = st.fixed_dictionaries(
    {
        "key": st.sampled_from("ab"),
        "model": st.sampled_from("xy"),
        "tokens": st.sampled_from([0, 5, 30, 60, 100]),
        "cost": st.fixed_dictionaries({"jobs": st.integers(0, 2)}),
        "max_wait": st.sampled_from([None, None, None, 0, 4.5, 20.5]),
    }
)
steps = st.one_of(
    st.tuples(st.just("call"), calls),
    st.tuples(st.just("call"), calls),
    st.tuples(st.just("settle"), st.integers(0, 99), st.integers(0, 120)),
    st.tuples(st.sampled_from(["finish", "cancel"]), st.integers(0, 99)),
    st.tuples(st.just("sleep"), st.sampled_from([1.01, 3.01, 10.01])),
)


@dataclass(eq=False)
class Call:
    options: dict
    task: asyncio.Task = None
    permit: object = None
    at: float = None
    tokens: int = 0
    excess: tuple = (0, 0)
    open: bool = False

    def amount(self, limit):
        return {"requests": 1, "tokens": self.options["tokens"], **self.options["cost"]}[limit.unit]

    def meters(self):
        return [(lim, *(self.options[s] for s in lim.scope)) for lim in LIMITS if self.amount(lim)]


class Model:
    def __init__(self):
        self.limiter, self.calls = Limiter(*LIMITS, margin=0), []

    def used(self, meter):
        limit, *scope = meter
        total = 0
        for call in self.calls:
            if call.at is None or [call.options[s] for s in limit.scope] != scope:
                continue
            if isinstance(limit, Slots):
                total += call.amount(limit) * call.open
            elif limit.unit == "tokens":
                entries = (call.at, call.tokens), call.excess
                total += sum(amount for at, amount in entries if at + limit.per > now())
            else:
                total += call.at + limit.per > now()
        return total

    def short(self, call):
        return [m for m in call.meters() if self.used(m) + call.amount(m[0]) > m[0].limit]

    async def run(self, call):
        try:
            async with self.limiter.reserve(**call.options) as call.permit:
                assert not self.short(call), "admitted past a limit"
                earlier = self.calls[: self.calls.index(call)]
                assert not any(c.meters() == call.meters() for c in self.waiting(earlier)), (
                    "overtook"
                )
                call.at, call.tokens, call.open = now(), call.options["tokens"], True
                try:
                    await asyncio.Event().wait()
                finally:
                    call.open = False
        except WaitTooLong:
            assert call.options["max_wait"] is not None

    @staticmethod
    def waiting(calls):
        return [call for call in calls if call.at is None and not call.task.done()]

    def check_nobody_sleeps_who_could_go(self):
        blocked = set()
        for call in self.waiting(self.calls):
            blocked.update(self.short(call))
            assert blocked.intersection(call.meters()), "left asleep"

    async def play(self, kind, *args):
        holders = [call for call in self.calls if call.open]
        chosen = self.waiting(self.calls) if kind == "cancel" else holders
        if kind == "call":
            self.calls.append(call := Call(args[0]))
            call.task = asyncio.create_task(self.run(call))
        elif kind == "sleep":
            await asyncio.sleep(args[0])
        elif chosen and kind == "settle":
            call, amount = chosen[args[0] % len(chosen)], args[1]
            call.excess, call.tokens = (
                (now(), max(0, amount - call.tokens)),
                min(amount, call.tokens),
            )
            call.permit.settle(tokens=amount)
        elif chosen:
            chosen[args[0] % len(chosen)].task.cancel()
        await asyncio.sleep(0.00013)
        self.check_nobody_sleeps_who_could_go()


@settings(max_examples=300)
@given(st.lists(steps, min_size=10, max_size=70))
def test_the_limiter_agrees_with_a_naive_model(script):
    async def main():
        model = Model()
        for step in script:
            await model.play(*step)
        for call in model.calls:
            call.task.cancel()
        for result in await asyncio.gather(*(c.task for c in model.calls), return_exceptions=True):
            if isinstance(result, Exception):
                raise result
        await asyncio.sleep(46)
        assert [limit.used for limit in (await model.limiter.status()).limits if limit.used] == []
        assert (await model.limiter.status()).waiting == 0

    run_virtual(main())

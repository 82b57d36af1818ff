"""Properties of the estimator, against servers whose way of counting the test chooses."""

import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from aiosluice.providers._estimator import Estimator
from aiosluice.providers._prompts import Prompt

quick = settings(max_examples=50)
seeds, rates, framing = st.integers(0, 2**32), st.floats(0.3, 1.5), st.integers(0, 30)


def text(characters, **more):
    return Prompt(characters / 2, characters / 6, characters, **more)


def trained(rate, added, draw, calls=60):
    estimator = Estimator()
    for _ in range(calls):
        prompt = text(draw.randint(20, 4000))
        estimator.learn(prompt, round(rate * prompt.guess + added))
    return estimator


@quick
@given(st.lists(st.tuples(st.integers(0, 10**7), st.integers(0, 3), st.integers(0, 10**15))))
def test_any_reports_leave_a_finite_estimate(reports):
    estimator = Estimator(1000)
    for size, attachments, reported in reports:
        prompt = text(size, attachments=attachments)
        estimator.learn(prompt, reported)
        assert 0 <= estimator.least(prompt) <= estimator.estimate(prompt) < math.inf


@quick
@given(rates, framing, seeds, st.integers(200, 50_000))
def test_a_steady_server_is_covered_closely(rate, added, seed, size):
    real = rate * size / 2 + added
    estimate = trained(rate, added, random.Random(seed)).estimate(text(size))
    assert real <= estimate <= 1.15 * real + 10


@quick
@given(st.floats(0.3, 1.2), st.floats(0.02, 0.2), seeds)
def test_few_prompts_exceed_their_estimate_however_they_vary(rate, spread, seed):
    estimator, draw, over = Estimator(), random.Random(seed), 0
    for _ in range(300):
        prompt = text(draw.randint(100, 4000))
        real = round(rate * prompt.guess * draw.lognormvariate(0, spread))
        over += real > estimator.estimate(prompt)
        estimator.learn(prompt, real)
    assert over <= 18


@quick
@given(st.integers(1, 30), st.integers(1, 10))
def test_one_short_prompt_says_little_about_long_ones(size, reported):
    estimator = Estimator()
    estimator.learn(text(size), reported)
    assert estimator.estimate(text(10_000)) >= 2500


@quick
@given(rates, seeds, st.integers(1, 10**5))
def test_token_ids_are_never_scaled(rate, seed, ids):
    estimator = trained(rate, 0, random.Random(seed))
    assert ids <= estimator.estimate(text(0, ids=ids)) <= ids + 20


@quick
@given(rates, seeds, st.integers(5000, 10**9), st.integers(1, 5))
def test_absurd_reports_are_forgotten_at_the_next_sound_one(rate, seed, absurd, times):
    estimator, real = trained(rate, 0, random.Random(seed)), round(100 * rate)
    for reported in [absurd] * times + [real]:
        estimator.learn(text(200), reported)
    assert real <= estimator.estimate(text(200)) <= 2 * real
    assert 0.95 <= estimator.estimate(text(20_000)) / (10_000 * rate) <= 1.3


@quick
@given(rates, st.integers(1000, 30_000), seeds)
def test_what_the_server_adds_does_not_grow_with_the_text(rate, added, seed):
    estimator, real = trained(rate, added, random.Random(seed), 150), 2000 * rate + added
    assert 0.97 * real <= estimator.estimate(text(4000)) <= 1.6 * real
    assert estimator.estimate(text(20)) >= 0.9 * added


@quick
@given(rates, st.integers(50, 20_000), seeds)
def test_an_attachments_cost_is_learned(rate, cost, seed):
    estimator, draw = Estimator(1000), random.Random(seed)
    for _ in range(60):
        prompt = text(draw.randint(20, 2000), attachments=draw.randint(1, 3))
        estimator.learn(prompt, round(rate * prompt.guess + cost * prompt.attachments))
    assert 1 <= estimator.estimate(text(200, attachments=5)) / (100 * rate + 5 * cost) <= 1.4

"""How the estimate of a prompt fares against a server that counts with a real tokenizer."""

import random
from functools import cache

from aiosluice import MemoryStore, Session, providers
from aiosluice.testing import Userbot

from .common import CHAT, installed, table
from .load import default_retry, document, keep_busy, network
from .quota import in_virtual_time
from .texts import KINDS

TOKENIZERS = {"GPT-2": "openai-community/gpt2", "XLM-RoBERTa": "FacebookAI/xlm-roberta-base"}
MAX_TOKENS = 200


def size(draw):
    return round(20 * 400 ** draw.random())  # from 20 to 8,000 characters


def shuffled(number, draw):
    return draw.choice([*KINDS.values()])(draw, size(draw))


def in_runs(number, draw):
    return [*KINDS.values()][number // 100 % len(KINDS)](draw, size(draw))


def blended(number, draw):
    return "\n".join(kind(draw, size(draw) // 2) for kind in draw.sample([*KINDS.values()], 2))


def short_then_long(number, draw):
    return draw.choice([*KINDS.values()])(draw, 20 if number < 100 else draw.randint(2000, 4000))


MIXES = {  # from a call's number and a `random.Random` to its prompt
    "All five, shuffled": shuffled,
    "All five, in runs of 100": in_runs,
    "Two kinds in each prompt": blended,
    "100 short, then long": short_then_long,
    **{f"Only {name}": lambda _, draw, k=kind: k(draw, size(draw)) for name, kind in KINDS.items()},
}


def load(name):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(name).compile()
    return cache(lambda text: len(tokenizer.encode(text).ids))


async def play(mix, count, seed, options):
    """Gives the sends, those refused, the calls lost, and the share of the quota that was used."""

    async def call(number):
        text = mix(number, random.Random(f"{seed} {number}"))
        messages = [{"role": "user", "content": text}]
        body = {"model": "m", "messages": messages, "max_tokens": MAX_TOKENS}
        return (await document(api.post(CHAT, json=body)))["usage"]["total_tokens"]

    limits, windows = (options.requests, options.tokens), 3 * options.windows
    provider, retry = providers.userbot(*limits, options.per), default_retry(options)
    async with (
        Userbot(*limits, tokenizer=count, seed=seed, **network(options)) as server,
        Session(provider, server.url, store=MemoryStore(), retry=retry) as api,
    ):
        tally = await keep_busy(call, options.callers, windows * options.per)
    share = max(tally["done"] / options.requests, tally["used"] / options.tokens) / windows
    return server.statuses.total(), server.statuses[429], tally["lost"], share


def run(options):
    for package in "looptime", "tokenizers":
        if not installed(package):
            yield f"This section is left out: {package} is not installed."
            return
    try:
        counters = {name: load(model) for name, model in TOKENIZERS.items()}
    except Exception as error:  # `tokenizers` raises nothing more specific
        yield f"This section is left out: the tokenizers could not be loaded ({error})."
        return
    rows = []
    for name, count in counters.items():
        for prompts, mix in MIXES.items():
            sends, refused, lost, share = in_virtual_time(play(mix, count, options.seed, options))
            refusals = f"{refused} ({refused / max(1, sends):.2%})"
            rows.append((name, prompts, f"{sends:,}", refusals, lost, f"{share:.1%}"))
    yield table(("Tokenizer", "Prompts", "Sends", "Refused", "Lost", "Share of quota"), rows)

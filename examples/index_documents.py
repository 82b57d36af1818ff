"""Index documents by their embeddings, and after an edit pay only for what changed.

For the real service, drop the simulator, `per` and `margin`, give your own URL and key, and keep
the cache's file.
"""

import asyncio
import tempfile

from aiosluice import Cache, Session, providers
from aiosluice.testing import Userbot

MINUTE = 1  # seconds
MARGIN = 0.25  # for a request's way to the server: the default is too fine for so short a minute
DOCUMENTS = {
    f"manual-{n}.txt": "\n\n".join(
        f"Step {step} for model {n}: switch it off, wait a minute, and check the filter."
        for step in range(10)
    )
    for n in range(300)
}


async def build_index(api: Session) -> dict[str, list[list[float]]]:
    """Each document asks for its own chunks. The session groups them to fit the quota."""
    calls = [api.embed(text.split("\n\n"), model="embedder") for text in DOCUMENTS.values()]
    return dict(zip(DOCUMENTS, await asyncio.gather(*calls), strict=True))


async def main(folder: str) -> None:
    provider, cache = providers.userbot(per=MINUTE), Cache(f"sqlite:///{folder}/vectors.db")
    async with (
        Userbot(per=MINUTE) as server,
        Session(provider, server.url, api_key="demo", cache=cache, margin=MARGIN) as api,
    ):
        index = await build_index(api)
        print(f"First run: {sum(map(len, index.values())):,} chunks in {len(server.log)} requests")

        DOCUMENTS["manual-7.txt"] += " Never use soap."
        await build_index(api)
        sent, hits = len(server.embedded[-1]), (await api.status()).hits
        print(f"After an edit: {sent} chunk sent, {hits:,} from the cache")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))

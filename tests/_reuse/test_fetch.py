"""`fetch`: the parsed reply, or one of our errors."""

import pickle

import pytest
from aiohttp import web
from support import CHAT, KEY, chat, hang_up, reply, serve, session

from aiosluice import RequestFailed, providers


async def test_the_method_follows_the_body_and_the_reply_is_parsed():
    def handler(request, n):
        return web.Response(status=204) if n == 3 else reply(body={"n": n, "id": 2**70})

    async with serve(handler) as server, session(providers.backresto(), server) as api:
        assert await api.fetch("/x", params={"a": 1}) == {"n": 0, "id": 2**70}
        await api.fetch("/x", json={})
        await api.fetch("/x", data=b"")
        assert await api.fetch("/x", method="delete") is None
    assert [seen.method for seen in server.seen] == ["GET", "POST", "POST", "DELETE"]
    assert server.seen[0].path == "/x?a=1"


@pytest.mark.parametrize(
    ("answer", "status", "body", "said"),
    [
        (lambda r: reply(401, [KEY], x_request_id="r1"), 401, '["<key>"]', "answered 401"),
        (lambda r: web.Response(text="<html>"), 200, "<html>", "not JSON"),
        (hang_up, None, "", "ServerDisconnectedError"),
    ],
)
@pytest.mark.parametrize("for_all", [True, False])
async def test_a_failure_has_its_status_and_body(answer, status, body, said, for_all):
    async with (
        serve(lambda request, n: answer(request)) as server,
        session(providers.userbot(), server, raise_for_status=for_all) as api,
    ):
        with pytest.raises(RequestFailed, match=said) as caught:
            await api.fetch(CHAT, json=chat(max_tokens=5), raise_for_status=not for_all or None)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.body, error.sent) == (status, body, True)
    assert error.request_id == ("r1" if status == 401 else None)


async def test_a_stream_or_a_mistyped_option_is_refused_unsent():
    async with serve(lambda *_: reply()) as server, session(providers.userbot(), server) as api:
        with pytest.raises(ValueError, match="use post"):
            await api.fetch(CHAT, json=chat(stream=True))
        with pytest.raises(TypeError, match="jsn"):
            await api.fetch(CHAT, jsn={})
    assert not server.seen

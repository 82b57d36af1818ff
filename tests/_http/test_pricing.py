"""What a call reserves."""

import base64
import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CHAT,
    about,
    chat,
)

from aiosluice import MemoryStore, NeverFits, Session, providers

FIELDS = [
    "type",
    "data",
    "n",
    "max_tokens",
    "model",
    "tools",
    "messages",
    "content",
    "cache_control",
    "generationConfig",
]


def quote(body, path=CHAT, **options):
    api = Session(providers.userbot(**options), "http://127.0.0.1", store=MemoryStore())
    return api.quote("POST", path, json=body)


class TestPricing:
    @pytest.mark.parametrize(
        ("path", "body", "ceiling"),
        [
            (CHAT, chat(), 16_384),
            (CHAT, chat(max_tokens=None), 16_384),
            (CHAT, chat(max_tokens="many"), 16_384),
            (CHAT, chat(max_tokens=100), 100),
            (CHAT, chat(max_tokens=100, n=3), 300),
            (CHAT, chat(max_completion_tokens=100), 16_384),
            (CHAT, chat(max_completion_tokens=20_000), 20_000),
            ("/v1/responses", {"model": "m", "input": "hi", "max_tokens": 70}, 70),
            ("/v1/responses", {"model": "m", "input": "hi"}, 16_384),
            ("/v1/embeddings", {"model": "m", "input": ["hi", "there"]}, 0),
            ("/v1/messages/count_tokens", chat(), 0),
        ],
    )
    def test_ceiling(self, path, body, ceiling):
        found = quote(body, path)
        assert (found.model, found.ceiling) == ("m", ceiling)
        assert found.amounts == {"requests": 1, "tokens": found.prompt + ceiling}

    @pytest.mark.parametrize(
        ("char", "tokens"), [("a", 500), ("я", 1350), ("漢", 2200), ("\ud800", 500)]
    )
    def test_the_first_guess_by_script(self, char, tokens):
        assert quote(chat(char * 1000)).prompt == about(tokens, 10)

    def test_tools_count_and_attachments_are_not_text(self):
        tool = {"type": "function", "function": {"name": "f", "description": "d" * 2000}}
        assert quote(chat(tools=[tool])).prompt == about(1040, 20)
        data = base64.b64encode(random.Random(0).randbytes(10**6)).decode()
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
            {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
            {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{data}"}},
        ]
        assert quote(chat(parts), attachment_tokens=100).prompt == about(300, 30)

    def test_another_spelling_of_the_ceiling_counts_if_the_user_says_so(self):
        fields = "max_tokens", "max_completion_tokens"
        assert quote(chat(max_completion_tokens=100), ceiling_fields=fields).ceiling == 100
        with pytest.raises(ValueError, match="ceiling_fields"):
            providers.userbot(ceiling_fields=())

    def test_base64_is_an_attachment_unless_it_is_where_text_goes(self):
        data = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
        for message in {"images": [data]}, {"result": data}, {"content": [{"file_id": "f"}]}:
            assert quote({"messages": [message], "max_tokens": 1}).prompt == about(1000, 10)
        assert quote(chat(data, max_tokens=1)).prompt >= 20_000

    def test_a_tokenizer_replaces_the_guess(self):
        assert quote(chat("word " * 500), tokenizer=lambda text: len(text.split())).prompt == about(
            500, 5
        )

    def test_a_pessimistic_guess_alone_is_no_refusal(self):
        assert quote(chat("a" * 200_000, max_tokens=100)).amounts["tokens"] == 60_000

    def test_never_fits_says_what_to_do(self):
        with pytest.raises(NeverFits) as caught:
            quote(chat(), tokenizer=lambda _: 53_616)
        assert str(caught.value) == (
            "needs 70,000 tokens (53,616 prompt + 16,384 default max_tokens) but userbot allows "
            "60,000 per 60 s. Set max_tokens to 6,384 or less. Not sent."
        )

    @given(
        st.recursive(
            st.none() | st.floats() | st.text(),
            lambda v: (
                st.lists(v)
                | st.dictionaries(
                    st.sampled_from(FIELDS),
                    v,
                )
            ),
        )
    )
    def test_any_json_body_has_a_price(self, body):
        with suppress(NeverFits):
            assert 0 <= quote(body).amounts["tokens"] <= 60_000
        for preset in providers.anthropic, providers.gemini:
            api = Session(preset(), "http://127.0.0.1", store=MemoryStore())
            assert api.quote("POST", CHAT, json=body).amounts["tokens"] >= 0

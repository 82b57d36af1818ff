"""Vectors, as a reply and as the cache hold them."""

from __future__ import annotations

import struct
from base64 import b64decode
from typing import Any

import orjson

from .gateway import Whole

Vector = list[float]


def read_vectors(reply: Whole, count: int, name: str) -> list[Vector]:
    """The vectors of `count` texts, in the texts' order. `name` is the provider's."""
    reply.check(name)
    try:
        data = orjson.loads(reply.body)["data"]
        # A server that leaves out default values has no `index` on the first.
        by_index = {item.get("index", 0): _vector(item["embedding"]) for item in data}
    except (ValueError, TypeError, KeyError, AttributeError, struct.error):
        raise reply.failure(name, " with a body that is not a list of embeddings") from None
    if len(data) != count:
        raise reply.failure(name, f" with {len(data):,} vectors for {count:,} texts")
    if by_index.keys() != set(range(count)):
        raise reply.failure(name, " with vectors whose indexes do not match the texts")
    if len(set(map(len, by_index.values()))) > 1:
        raise reply.failure(name, " with vectors of different lengths")
    return [by_index[index] for index in range(count)]


def _vector(embedding: Any) -> Vector:
    if isinstance(embedding, str):
        embedding = unpack(b64decode(embedding, validate=True), "f")
    if not (embedding and isinstance(embedding, list)):
        raise TypeError
    sum(embedding)  # the fastest way to find what is not a number
    return embedding


def pack(vector: Vector) -> bytes:
    """Little-endian doubles, so that a hit is equal to the first answer."""
    return struct.pack(f"<{len(vector)}d", *vector)


def unpack(data: bytes, kind: str = "d") -> Vector:
    return list(struct.unpack(f"<{len(data) // struct.calcsize(kind)}{kind}", data))

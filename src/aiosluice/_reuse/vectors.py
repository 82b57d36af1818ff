"""Vectors, as a reply and as the cache hold them."""

from __future__ import annotations

import struct
from base64 import b64decode

import msgspec

from .gateway import Whole

Vector = list[float]


class _Item(msgspec.Struct, gc=False):
    embedding: Vector | str  # text is base64 of 32-bit floats
    index: int = 0  # a server that leaves out default values has none on the first


class _Embeddings(msgspec.Struct):
    data: list[_Item]


_decode = msgspec.json.Decoder(_Embeddings).decode


def read_vectors(reply: Whole, count: int, name: str) -> list[Vector]:
    """The vectors of `count` texts, in the texts' order. `name` is the provider's."""
    reply.check(name)
    try:
        data = _decode(reply.body).data
        by_index = {item.index: _vector(item.embedding) for item in data}
    except (msgspec.DecodeError, ValueError, RecursionError, struct.error) as error:
        fault = f" with a body that is not a list of embeddings ({error})"
        raise reply.failure(name, fault) from None
    if len(data) != count:
        raise reply.failure(name, f" with {len(data):,} vectors for {count:,} texts")
    if by_index.keys() != set(range(count)):
        raise reply.failure(name, " with vectors whose indexes do not match the texts")
    if len(widths := set(map(len, by_index.values()))) > 1 or 0 in widths:
        raise reply.failure(name, " with vectors that are empty or of different lengths")
    return [by_index[index] for index in range(count)]


def _vector(embedding: Vector | str) -> Vector:
    if isinstance(embedding, str):
        return unpack(b64decode(embedding, validate=True), "f")
    return embedding


def pack(vector: Vector) -> bytes:
    """Little-endian doubles, so that a hit is equal to the first answer."""
    return struct.pack(f"<{len(vector)}d", *vector)


def unpack(data: bytes, kind: str = "d") -> Vector:
    return list(struct.unpack(f"<{len(data) // struct.calcsize(kind)}{kind}", data))

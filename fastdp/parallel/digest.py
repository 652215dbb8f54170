"""The number by which the engine compares something between ranks."""

import hashlib


def digest(value: object) -> int:
    """Of its `repr`, which must not depend on the process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little")

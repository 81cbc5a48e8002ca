"""All randomness is derived from names, so a resume has no generator state to restore."""

import hashlib

SEED_LIMIT = 2**31


def derive_seed(*names: object) -> int:
    """A seed in [0, SEED_LIMIT) that depends on `names` alone, in any process."""
    digest = hashlib.blake2b(repr(names).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") % SEED_LIMIT

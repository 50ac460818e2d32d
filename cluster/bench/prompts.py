"""Random prompts that depend only on a salt: the same for every server, and new for every run."""

import hashlib

from cluster.bench.workloads import Request

# Every vocabulary has these ids, and special tokens are seldom among them.
_TOKEN_IDS = bytes(32 + byte % 224 for byte in range(256))
# After a space, each word is one token to the common tokenizers.
_WORDS = (
    "air bed big box boy car cat city cold cup day dog door end eye face fire fish food game girl"
    " gold hand head hill home hot ice job key king land law line low man map milk moon name new"
    " night oil old park rain red road rock room run salt sea ship sky snow star sun time top town"
    " tree water wind"
)


def make_prompt(request: Request, salt: str, index: int, as_text: bool) -> list[int] | str:
    noise = bytearray()
    for position, hash_id in enumerate(request.hash_ids, 1):
        end = min(round(position * request.block_tokens), request.prompt_tokens)
        noise += _noise(f"{salt} block {hash_id}", end - len(noise))
    noise += _noise(f"{salt} request {index}", request.prompt_tokens - len(noise))
    if as_text:
        words = _WORDS.split()
        return " ".join([words[byte % len(words)] for byte in noise])
    return list(noise.translate(_TOKEN_IDS))


def _noise(key: str, size: int) -> bytes:
    # A shorter digest is a prefix of a longer one, so a partial block shares what it has.
    return hashlib.shake_128(key.encode()).digest(size)

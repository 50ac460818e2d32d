from collections import Counter
from types import SimpleNamespace

import pytest

from decode.turns import Turns
from engine.backends.registry import backend_info


def sequence(key, mask_s=None, is_bulk=False):
    matcher = mask_s and SimpleNamespace(mask_s=mask_s)
    return SimpleNamespace(key=key, matcher=matcher, record=SimpleNamespace(is_bulk=is_bulk))


def steps_joined(sequences, steps, backend="cpu"):
    turns = Turns(SimpleNamespace(backend=backend))
    return Counter(each.key for _ in range(steps) for each in turns.choose(sequences))


def test_slow_masks_take_turns_and_the_others_join_every_step():
    slow = [sequence(index, 0.02) for index in range(20)]
    joined = steps_joined([*slow, sequence("quick", 0.0001), sequence("plain")], 30)
    assert joined == {"quick": 30, "plain": 30} | dict.fromkeys(range(20), 3)


@pytest.mark.parametrize(
    ("backend", "chats", "steps"), [("cpu", 0, 6), ("cpu", 1, 2), ("triton", 1, 6)]
)
def test_bulk_choices_take_turns_only_beside_a_chat_that_they_would_slow(backend, chats, steps):
    rows = int(3 * 4 * backend_info("cpu").step_costs.free_tokens)
    bulk = [sequence(index, is_bulk=True) for index in range(rows)]
    joined = steps_joined(bulk + [sequence("chat")] * chats, 6, backend)
    assert joined == Counter(dict.fromkeys(range(rows), steps), chat=6 * chats)

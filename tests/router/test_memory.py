import pytest

from router.errors import ApiError
from router.memory import MemoryBudget, Reservation


class Budget(MemoryBudget):
    def __init__(self):
        super().__init__(1000, lambda: self.now)
        self.now, self.evicted = 0.0, []

    def take(self, size_bytes):
        reservation = Reservation(lambda error: self.evicted.append((reservation, error.status)))
        self.resize(reservation, size_bytes)
        return reservation

    def refusal(self, size_bytes):
        with pytest.raises(ApiError) as raised:
            self.take(size_bytes)
        return raised.value.status, raised.value.code


def test_large_requests_leave_room_for_smaller_ones():
    budget = Budget()
    large = [budget.take(100) for _ in range(9)]
    assert budget.refusal(100) == (429, "request_memory_limit")
    small = [budget.take(10) for _ in range(9)]
    for reservation in large + small:
        budget.release(reservation)
    assert budget.free_bytes == 1000


def test_what_could_never_fit_is_not_told_to_try_again():
    budget = Budget()
    assert budget.refusal(501) == (400, "request_size_limit")
    assert budget.take(500).size_bytes == 500


def test_only_stalled_requests_are_evicted_and_only_as_many_as_needed():
    budget = Budget()
    _, caught_up, first, second = (budget.take(200) for _ in range(4))
    for reservation in (caught_up, first, second):
        budget.begin_wait(reservation)
    budget.end_wait(caught_up)
    assert budget.refusal(200)[0] == 429
    budget.now = 3
    budget.take(200)
    assert budget.evicted == [(first, 429)]
    budget.release(first)  # Its own task does this later.
    assert budget.free_bytes == 200

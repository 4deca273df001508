"""When batches start, and who is in them: the decisions that the queues and the cost model share.

Nothing here takes a lock or reads a clock. `request_queue` and `pass_queue` apply these rules to
real calls, and `mlrt.costmodel.simulated_batches` applies them in virtual time. Times are in
seconds, and `running` counts a queue's batches that are under way.
"""

from __future__ import annotations

from collections.abc import Iterable

import attrs

_FULL_ROWS = 192  # By then, reading the weights is a small part of a product's time.
# The wait for members to come back ends after this share of a batch's time with none in sight,
_PATIENCE = 1 / 8
_MAX_WAIT = 1 / 2  # and after this share in any case. Either is at least `max_delay`.
_MAX_SKIPPED_WAITS = 15  # After one in which nobody came, as when each client makes a single call.
# Reading fewer bytes of weights takes less time than meeting the other calls does. It is done only
# if they are a good part of the function's largest pass.
_MIN_BYTES, _GOOD_PART = 4 << 20, 1 / 16


def has_room_to_join(running: int, workers: int, waits_outside: bool) -> bool:
    """Whether another batch of joined rows may run. One that waits for I/O frees its worker."""
    return running < workers or waits_outside


def joins_now(is_full: bool, is_overdue: bool, running: int) -> bool:
    """Whether requests whose rows can be joined start now, given that there is room."""
    return is_full or is_overdue or not running


def is_worth_sharing(weight_bytes: int, largest_pass_bytes: int) -> bool:
    return weight_bytes >= min(_MIN_BYTES, largest_pass_bytes * _GOOD_PART)


def next_pass(rows: Iterable[int], max_calls: int, running: int, workers: int) -> tuple[int, bool]:
    """Return how many waiting calls, which have `rows`, may share a pass now, and if it is full."""
    calls = total_rows = 0
    for count in rows:
        calls, total_rows = calls + 1, total_rows + count
        if calls >= max_calls or total_rows >= _FULL_ROWS:
            return calls if running < workers else 0, True
    return 0 if running else calls, False


@attrs.define
class LastPass:
    """The last pass over some weights, whose members the next one waits for.

    `is_one_coming` says whether some request that shares passes is under way, but not yet waiting.
    """

    max_delay: float
    began: float = 0
    ended: float = 0
    duration_s: float = 0
    last_event: float = 0  # Its end, or the latest arrival since.
    expected: int = 0  # The members that the next pass waits for.
    held: int = 0  # How many of those were there already, and so are delayed by the wait.
    backoff: int = 0  # How many waits were to be skipped after the last one that was in vain.
    skips_left: int = 0

    def wait_left_s(self, now: float, is_one_coming: bool) -> float:
        """Return how much longer to wait for members to come back."""
        if not self.max_delay:
            return 0
        quiet_until = self.last_event + max(self.max_delay, self.duration_s * _PATIENCE)
        limit = self.ended + max(self.max_delay, self.duration_s * _MAX_WAIT)
        return (limit if is_one_coming else min(quiet_until, limit)) - now

    def note_arrival(self, now: float, is_one_coming: bool) -> None:
        if self.wait_left_s(now, is_one_coming) <= 0:
            self.expected = 0
        self.last_event = now

    def note_end(self, now: float, members: int, waiting: int) -> None:
        if self.held and members == self.held:
            self.skips_left = self.backoff = min(2 * self.backoff + 1, _MAX_SKIPPED_WAITS)
        elif self.held:
            self.backoff //= 2
        self.ended = self.last_event = now
        self.duration_s, self.expected, self.held = now - self.began, members + waiting, waiting
        if waiting and self.skips_left:
            self.skips_left, self.expected, self.held = self.skips_left - 1, 0, 0

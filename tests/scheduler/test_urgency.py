"""The order of an `UrgencyQueue`, and its fair turns, in virtual time."""

import math

import pytest

from mlrt_scheduler.policy import GiveWay, SlotTable
from mlrt_scheduler.semaphores import Semaphore
from mlrt_scheduler.urgency import FAIR_SHARE, FAIR_TURN_S, ROUTINE, Urgency, UrgencyQueue

HIGH = Urgency(-1, math.inf)


def take(queue):
    queue.take(item := queue.first())
    return item


def test_priority_comes_first_then_the_deadline_and_then_age():
    queue = UrgencyQueue()
    items = {
        "low": Urgency(1, 0),
        "old": ROUTINE,
        "young": ROUTINE,
        "late": Urgency(0, 9),
        "soon": Urgency(0, 5),
        "high": HIGH,
    }
    for seniority, (name, urgency) in enumerate(items.items()):
        queue.push(name, seniority, urgency)
    assert [take(queue) for _ in items] == ["high", "soon", "late", "old", "young", "low"]


def test_a_long_wait_among_equals_earns_no_turn_against_an_urgent_newcomer():
    queue = UrgencyQueue()
    for number in range(100):
        queue.push(number, number)
    for now in range(50):
        queue.advance(now)
        assert take(queue) == now
    queue.advance(50)
    queue.push("urgent", 1000, HIGH)
    assert take(queue) == "urgent"


def low_share_under_flood(urgent, urgent_s, low_s):
    """Serve a flood beside an endless supply of routine work, and return the latter's share."""
    queue, now, low_total, longest_wait = UrgencyQueue(), 0.0, 0.0, 0.0
    queue.push("low", -1)
    queue.push("flood", flood_since := now, urgent)
    while now < 20:
        queue.advance(now)
        if take(queue) == "low":
            now, low_total = now + low_s, low_total + low_s
            queue.advance(now)
            queue.push("low", -1)
        else:
            longest_wait, now = max(longest_wait, now - flood_since), now + urgent_s
            queue.advance(now)
            queue.push("flood", flood_since := now, urgent)
    return low_total / now, longest_wait


@pytest.mark.parametrize("urgent", [HIGH, Urgency(0, 1)], ids=["priority", "deadline"])
@pytest.mark.parametrize("urgent_s, low_s", [(0.001, 0.001), (0.05, 0.002), (0.002, 0.15)])
def test_what_a_flood_passes_over_still_gets_its_share(urgent, urgent_s, low_s):
    share, longest_wait = low_share_under_flood(urgent, urgent_s, low_s)
    assert share == pytest.approx(FAIR_SHARE, rel=0.2)
    assert longest_wait <= FAIR_TURN_S + low_s + 1e-9


def test_withdrawn_items_do_not_pile_up_under_live_ones():
    queue = UrgencyQueue()
    queue.push("stays", 0, HIGH)
    for number in range(1, 1000):
        queue.push(number, number)
        queue.remove(number)
    assert len(queue._by_urgency) < 100 and len(queue._by_age) < 100
    assert take(queue) == "stays"


def test_a_job_gives_way_only_to_a_more_urgent_one_and_not_in_its_fair_turn():
    slots = SlotTable(1)
    assert slots.should_give_way(ROUTINE) is GiveWay.NO
    slots.push("low", 0)
    assert slots.should_give_way(ROUTINE) is GiveWay.NO
    slots.push("first", 1, HIGH)
    slots.push("second", 2, HIGH)
    assert (slots.should_give_way(ROUTINE), slots.should_give_way(HIGH)) == (
        GiveWay.NOW,
        GiveWay.NO,
    )
    assert slots.exchange(1) == "first"
    slots.advance(1)
    assert slots.exchange(1) == "low"
    assert slots.should_give_way(ROUTINE) is GiveWay.SOON
    slots.advance(1 + 2 * FAIR_TURN_S)
    assert slots.should_give_way(ROUTINE) is GiveWay.NOW


def test_a_semaphore_grants_the_most_urgent_request():
    semaphore = Semaphore("a test")
    holder, routine, urgent = semaphore.request(), semaphore.request(), semaphore.request(HIGH)
    holder.release()
    assert (routine.signal.done, urgent.signal.done) == (False, True)
    urgent.release()
    assert routine.signal.done

"""When a shared pass waits for the members of the one before it."""

from mlrt.batching.policy import LastPass


def waits(last, passes, come_back):
    """Whether each pass waits, if one other call always arrives during the pass before it."""
    outcomes, members = [], 1
    for _ in range(passes):
        last.note_end(now=0, members=members, waiting=1)
        outcomes.append(last.expected > 1)
        members = 2 if come_back and outcomes[-1] else 1
    return outcomes


def test_callers_that_come_back_are_always_waited_for():
    assert all(waits(LastPass(0.002), 50, come_back=True))


def test_waits_become_rare_when_nobody_comes_back():
    outcomes = waits(LastPass(0.002), 50, come_back=False)
    assert [n for n, waited in enumerate(outcomes) if waited] == [0, 2, 6, 14, 30, 46]


def test_waiting_resumes_when_callers_begin_to_come_back():
    waits(last := LastPass(0.002), 100, come_back=False)
    assert all(waits(last, 50, come_back=True)[16:])

from mlrt_scheduler.futures import Signal


def test_a_signal_wakes_each_subscriber_once():
    signal, woken = Signal("test"), []
    signal.subscribe(lambda: woken.append("before"))
    assert signal.set(1) and not signal.set(2)
    signal.subscribe(lambda: woken.append("after"))
    assert (woken, signal.value) == (["before", "after"], 1)

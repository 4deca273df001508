from mlrt_scheduler.semaphores import Semaphore


def test_permits_are_granted_in_order_but_for_those_released_early():
    semaphore = Semaphore("test")
    first, second, third = semaphore.request(), semaphore.request(), semaphore.request()
    second.release()
    assert first.signal.done and not third.signal.done
    first.release()
    assert third.signal.done and not second.signal.done

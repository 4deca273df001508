import itertools
import sys
import threading

import numpy as np
import pytest

from mlrt.api.engine import Engine
from mlrt_scheduler import pool
from tests.helpers import program

THREE_BRANCHES = """
func.func @main(%x: I) -> (I, I, I) {
  %a = np.negative(%x) {cost = 9000000}
  %b = np.square(%x) {cost = 9000000}
  %c = np.sign(%x) {cost = 9000000}
  return %a, %b, %c
}"""


@pytest.mark.parametrize("timeout", [None, 60], ids=["computing at home", "waiting"])
def test_ctrl_c_at_any_point_in_the_pool_ends_the_call_and_loses_no_seat(timeout):
    entry = program(THREE_BRANCHES)._entry

    def interrupted_at(point, engine, outcomes):
        points = itertools.count()

        def strike(frame, event, _):
            # Python looks for signals on entering a function, and after calling a built-in one.
            inside = frame.f_code.co_filename == pool.__file__
            if inside and event in ("call", "c_return") and next(points) == point:
                raise KeyboardInterrupt

        sys.setprofile(strike)
        try:
            engine.run_sync(entry, (np.int64(3),), {}, timeout)
        except KeyboardInterrupt:
            outcomes.append("interrupted")
        sys.setprofile(None)
        outcomes.append(list(engine.run_sync(entry, (np.int64(3),), {}, timeout).values()))

    for point in itertools.count():
        engine, outcomes = Engine(2), []
        thread = threading.Thread(
            target=interrupted_at, args=(point, engine, outcomes), daemon=True
        )
        thread.start()
        thread.join(30)
        assert outcomes[-1:] == [[-3, 9, 1]], point
        engine.pool.close()
        assert (engine.pool.busy, engine.pool.queued, engine.calls) == (0, 0, {})
        if "interrupted" not in outcomes:
            break
    assert point > 20

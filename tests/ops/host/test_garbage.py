import platform
import sys

import pytest

from tests.faults import run_script


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.skipif("free-threading" in sys.version, reason="its objects are not on that heap")
def test_free_pages_below_a_live_block_are_given_back():
    process = run_script("""
        from mlrt_ops.host.garbage import trim_heap

        def anonymous_kb():
            return next(int(x.split()[1]) for x in open("/proc/self/status") if "RssAnon" in x)

        blocks = [b"x" * (10_000 + n) for n in range(3000)]
        del blocks[:-10]
        before = anonymous_kb()
        trim_heap()
        print(before - anonymous_kb())
    """)
    assert int(process.stdout) > 20_000, process.stderr

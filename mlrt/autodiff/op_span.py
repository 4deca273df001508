"""`OpSpan` delimits the ops to differentiate: those that a function or a `with` block records."""

from __future__ import annotations

from mlrt.ir.graph import Op
from mlrt.tracing.scope import current


class OpSpan:
    """The ops that the current scope records between this object's creation and `close`."""

    def __init__(self) -> None:
        self.scope = current()
        # Each end is marked by the op before it, or by None at the start of the scope. An index
        # would go stale, because differentiation may insert ops in front of earlier ones.
        self._start_marker = self._last_op()
        self._end_marker: Op | None = None
        self._is_closed = False

    def close(self) -> None:
        self._end_marker, self._is_closed = self._last_op(), True

    def ops(self) -> list[Op]:
        """The span's ops. While it is open, those recorded so far."""
        stop = self._index_after(self._end_marker) if self._is_closed else None
        return self.scope.builder.ops[self._index_after(self._start_marker) : stop]

    def _last_op(self) -> Op | None:
        return next(reversed(self.scope.builder.ops), None)

    def _index_after(self, marker: Op | None) -> int:
        ops = self.scope.builder.ops
        index = len(ops)
        while index and ops[index - 1] is not marker:
            index -= 1
        return index

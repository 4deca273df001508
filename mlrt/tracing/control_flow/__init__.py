"""Control flow on traced values.

Each helper traces the user's functions in inner scopes, and emits one control op that calls them.
Outside a trace they are plain Python (see `mlrt.tracing.untraced`).
"""

from mlrt.tracing.control_flow.branches import case, cond, try_call
from mlrt.tracing.control_flow.loops import while_loop
from mlrt.tracing.control_flow.map_rows import map

__all__ = ["case", "cond", "map", "try_call", "while_loop"]

"""`NotNative`, which keeps an op out of native regions.

A rule that raises `Unsupported` instead only turns its kernel into a host callback.
"""

from __future__ import annotations


class NotNative(Exception):
    """No native plan can include this op, even as a host callback.

    The op then runs kernel by kernel, which also reports any error in it. `reason` is a clause
    that can be shown to a user, such as "its result's shape depends on the data".
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

"""Generates the microkernels and the driver with LLVM, and loads them into this process.

Importing this package does not import llvmlite, but importing most of its modules does. So code
outside it imports them only inside the functions that compile or load native code.

The glossary in docs/architecture.md defines the project's terms, such as *microkernel*, *segment*,
*phase* and *arena*.
"""

from __future__ import annotations

import threading

# Held for every use of LLVM, which is not thread-safe, and which a fork must not catch halfway.
COMPILING = threading.RLock()

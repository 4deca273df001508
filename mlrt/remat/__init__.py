"""Rematerialisation: fits a module into a memory budget.

- `fit_memory` is the public function, `mlrt.fit_memory`.
- `footprints` finds the memory and time of each op, for the shapes of the largest call.
- `steps` models a function as steps that write and read buffers.
- `order_search` looks for a serial order of the steps, with repeats, that stays within a budget.
  `eviction` produces its candidates.
- `overlap` then finds the segments of that order that have room for concurrent streams.
- `fitting` divides the budget among a function and its callees.
- `rewriting` turns the plan into IR, marked as scheduled so that no later pass undoes it.

A *segment* is a range of consecutive steps in an order. The glossary in docs/architecture.md
defines the project's terms, such as *stream*.
"""

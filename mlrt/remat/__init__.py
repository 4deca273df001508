"""Fits a module into a memory budget.

`steps` reads a function as steps that make and read buffers. `recompute` finds an order of them,
with repeats, that stays within a budget in one stream. `overlap` then gives streams to the
stretches that have room for them. `fitting` shares a budget among functions, and marks them as
scheduled, so that no later pass undoes the plan.
"""

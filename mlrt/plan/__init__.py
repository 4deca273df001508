"""The planner: cuts each function into regions, and chooses how each of them runs.

`planner.plan_module` gives an `execution_plan.ModulePlan`. Code generation emits that plan, the
cost model prices it, and `explain` prints the result. None of them makes a choice of its own.

The glossary in docs/architecture.md defines the project's terms, such as *region*, *cluster*,
*boundary* and *stream*.
"""

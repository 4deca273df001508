"""Runners, which execute a call's tasks: on a trio loop, on an asyncio loop, or on a thread.

`dispatch.start_task` picks the runner. The modules that import trio or asyncio load on demand,
since both libraries import slowly.

The glossary in docs/architecture.md defines the project's terms, such as *owner* and *activity*.
"""

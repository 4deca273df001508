"""Picks the few things that explain most of a function's latency, and says what to try for each.

A finding's share is its time on the critical paths of all the calls, over all their time. So a slow
first call or a rare pause shows, although the median call has neither.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import attrs

from mlrt.formatting import duration, plural, share, short_location
from mlrt.profiler.records import Fallback, Subject, Totals, part_of, totals_of

_MAX_FINDINGS = 5
_MIN_SHARE = 0.05
_MIN_SCHEDULING_SHARE = 0.15  # Some of it is unavoidable, and some is the profiler's own.
_MIN_FALLBACK_SHARE = 0.01
_TAIL_FACTOR = 2  # A slowest call that took this many times the median needs an explanation.
_WEIGHTED_KERNELS = ("matmul", "conv", "einsum", "dot")


@attrs.frozen
class Finding:
    """Something that took `ns` of the critical paths. `text` and `advice` are sentences."""

    kind: str
    ns: int
    text: str
    advice: str
    min_share: float = _MIN_SHARE


def findings_of(subject: Subject) -> list[Finding]:
    """Return the findings, the largest first."""
    totals = totals_of(subject)
    candidates = [
        *_runtime_findings(subject, totals),
        *_waiting_findings(subject, totals),
        *_kernel_findings(subject, totals),
        *(_fallback_finding(x, subject) for x in totals.fallbacks),
    ]
    tail_part, tail_text = _tail(subject)
    kept = []
    for finding in sorted(candidates, key=lambda finding: -finding.ns):
        if finding.kind == tail_part:
            kept.append(attrs.evolve(finding, text=f"{finding.text} {tail_text}"))
            tail_part = ""
        elif finding.ns >= max(1, finding.min_share * totals.wall) and len(kept) < _MAX_FINDINGS:
            kept.append(finding)
    return kept


def _tail(subject: Subject) -> tuple[str, str]:
    """Return the part that made the slowest call far slower than the median, and a sentence."""
    slowest, typical = subject.slowest, subject.typical
    if slowest is None or slowest.wall < _TAIL_FACTOR * typical.wall or subject.totals is None:
        return "", ""
    parts: Counter[str] = Counter()
    for span in slowest.path:
        parts[part_of(span.state)] += span.end - span.start
    excess = parts.copy()
    for span in typical.path:
        excess[part_of(span.state)] -= span.end - span.start
    part = max(excess, key=excess.__getitem__, default="")
    if part in ("io", "scheduling") or 2 * excess[part] < slowest.wall - typical.wall:
        return "", ""  # Those two parts have several causes, each with a finding of its own.
    portion = share(parts[part], slowest.wall)
    return part, f"That was {portion} of the slowest call, which took {duration(slowest.wall)}."


def _in_calls(subject: Subject, totals: Totals, part: str) -> str:
    """Say how many calls had `part`, and for how long."""
    time, calls = totals.parts[part].total, max(1, totals.parts[part].calls)
    if subject.calls == 1:
        return f"for {duration(time)}"
    if calls == subject.calls or subject.totals is None:
        return f"for {duration(time / calls)} a call"
    return f"for {duration(time)} in all, mostly in {calls:,} of {subject.calls:,} calls"


def _runtime_findings(subject: Subject, totals: Totals) -> Iterator[Finding]:
    """Yield the time that went to neither kernels nor waits."""
    parts = {name: part.total for name, part in totals.parts.items()}
    if ns := parts.get("planning", 0):
        where = _in_calls(subject, totals, "planning")
        if 2 * totals.patching > ns:
            text = f"Native plans were fitted to shapes not seen lately, {where}."
            advice = "Pad inputs to fewer different sizes, if the padding costs less than this."
        else:
            text = f"Native code was planned and compiled, {where}."
            advice = (
                "Call `warm_up` with the largest shapes that you expect, before the first call."
            )
        yield Finding("planning", ns, text, advice)
    if ns := parts.get("off_cpu", 0):
        yield Finding(
            "off_cpu",
            ns,
            "The host was busy: the OS kept threads that had work off the CPU, "
            f"{_in_calls(subject, totals, 'off_cpu')}. Kernels' times leave that out.",
            "Look for other busy processes or threads, a container's CPU quota, or more workers "
            "than free cores.",
        )
    if ns := parts.get("gc", 0):
        yield Finding(
            "gc",
            ns,
            f"Python's garbage collector stopped calls, {_in_calls(subject, totals, 'gc')}.",
            "Call `gc.freeze()` once the application has loaded, so that collections skip its "
            "long-lived objects.",
        )
    asleep = sum(totals.asleep[x] for x in _kernels_of(totals, "numpy", "native"))
    yield Finding(
        "gil",
        totals.awaiting_gil + asleep,
        "Threads slept between or inside built-in kernels, which is how waiting for the GIL shows.",
        "Move other Python work that keeps a thread busy to another process.",
    )
    yield Finding(
        "scheduling",
        parts["scheduling"] - totals.awaiting_gil,
        "Time went between kernels: to starting calls, passing work between threads, and the "
        "profiler's own logging.",
        "Give each call, and each trip of a loop, more work. Compare with an unprofiled run.",
        _MIN_SCHEDULING_SHARE,
    )


def _waiting_findings(subject: Subject, totals: Totals) -> Iterator[Finding]:
    if ns := totals.parts["worker"].total:
        where, workers = _in_calls(subject, totals, "worker"), plural(subject.workers, "worker")
        advice = "Add workers if there are idle cores."
        if totals.overlapped:
            advice += " Otherwise batch the calls, limit the load, or give urgent ones a priority."
        text = f"Work that was ready waited its turn on {workers}, {where}."
        yield Finding("worker", ns, text, advice)
    if "batch_wait" in totals.parts and (ns := totals.parts["batch_wait"].total):
        yield Finding(
            "batch_wait",
            ns,
            f"Calls waited for a batch to start, {_in_calls(subject, totals, 'batch_wait')}. "
            f"On average a call was in a batch of {_mean_batch(totals)}.",
            "A call waits for the batch before its own, and up to `max_delay` for company. Lower "
            "`max_delay` if batches are small; otherwise add workers or limit the load.",
        )
    for index, kernel in enumerate(subject.kernels):
        if kernel.waits:
            is_own, typical = not kernel.name.startswith("mlrt."), duration(kernel.each.p50)
            yield Finding(
                "io",
                totals.critical[index],
                f"Calls waited for {_named(subject, index)}, typically for {typical}.",
                "Make it faster, cache it, or bound it with `mlrt.try_call` and a timeout."
                if is_own
                else "Speed up the other end: the queue's producer or consumer, or the reader.",
            )
    for what, ns in totals.waits.items():
        yield Finding("io", ns, f"Calls waited for {what}.", "Make that available sooner.")


def _mean_batch(totals: Totals) -> str:
    return f"{totals.batch_members / max(1, totals.batch_turns):.1f}"


def _named(subject: Subject, index: int) -> str:
    kernel = subject.kernels[index]
    location = short_location(kernel.location)
    if location == kernel.location:
        location = location.rpartition("/")[2]
    return f"{kernel.name} at {location}"


def _kernels_of(totals: Totals, *backends: str) -> set[int]:
    return {x for region in totals.regions if region.backend in backends for x in region.kernels}


def _kernel_findings(subject: Subject, totals: Totals) -> Iterator[Finding]:
    """Yield the time in kernels: each user's kernel, NumPy's, and the rest by name."""
    users, in_numpy = _kernels_of(totals, "user"), _kernels_of(totals, "numpy")
    by_name: Counter[str] = Counter()
    for index, kernel in enumerate(subject.kernels):
        if index in users and not kernel.waits:
            yield _user_kernel_finding(subject, totals, index)
        elif not kernel.waits and index not in in_numpy:
            by_name[kernel.name] += totals.critical[index]
    if in_numpy:
        yield _numpy_finding(subject, totals)
    if by_name:
        yield _compute_finding(totals, by_name)


def _user_kernel_finding(subject: Subject, totals: Totals, index: int) -> Finding:
    ns, asleep, name = totals.critical[index], totals.asleep[index], _named(subject, index)
    if 2 * asleep > ns:
        return Finding(
            "sleeping_kernel",
            ns,
            f"Your kernel {name} held its thread, but was asleep for {share(asleep, ns)} of that "
            "time: it waited for I/O, a lock, the GIL or threads of its own.",
            "If it waits for I/O, declare it with `blocking=True` or make it async, so that other "
            "work can go on meanwhile.",
        )
    typical = duration(subject.kernels[index].each.p50)
    text = f"Your kernel {name} typically took {typical}."
    return Finding("user_kernel", ns, text, "Profile its Python code, or cache its results.")


def _numpy_finding(subject: Subject, totals: Totals) -> Finding:
    regions = [region for region in totals.regions if region.backend == "numpy"]
    largest = max(regions, key=lambda region: region.critical)
    index = max(largest.kernels, key=totals.critical.__getitem__)
    count = len(_kernels_of(totals, "numpy"))
    name, where = _named(subject, index), "ran in NumPy, not in native code"
    text = f"{count:,} kernels {where}, above all {name}" if count > 1 else f"{name} {where}"
    return Finding(
        "numpy",
        sum(region.critical for region in regions),
        f"{text}: {largest.reason}." if largest.reason else f"{text}.",
        "`explain` gives the reason for each region, and shows whether a change makes it native.",
    )


def _compute_finding(totals: Totals, by_name: Counter[str]) -> Finding:
    ((name, ns),) = by_name.most_common(1)
    text = "Native kernels computed" if totals.regions else "Kernels computed"
    if "batch_compute" in totals.parts and totals.parts["batch_compute"].total:
        text += f", for batches of {_mean_batch(totals)} calls on average"
    text += f". Of their time, {share(ns, by_name.total())} went to {name}."
    advice = "Give them smaller inputs, or more workers if there are idle cores."
    if any(part in name for part in _WEIGHTED_KERNELS):
        advice = "Do less arithmetic, with smaller inputs or a smaller or quantized model; or add "
        advice += "workers if there are idle cores."
    return Finding("compute", by_name.total(), text, advice)


def _fallback_finding(fallback: Fallback, subject: Subject) -> Finding:
    times = f"{plural(fallback.count, 'time')} in {plural(subject.calls, 'call')}"
    location, cause = short_location(fallback.location), fallback.cause
    if fallback.kind == "try_call":
        text = f"The `try_call` at {location} fell back {times} ({cause}), after spending this."
        advice = "Repair what it tries, or give it a shorter timeout."
    elif fallback.kind == "batch":
        text = f"A batch at {location} failed, and its calls ran again alone, {times}."
        advice = "Reject bad requests before they are batched. `batch_statistics` counts these."
    else:
        text = f"Native code at {location} gave way to NumPy {times}: {cause}."
        advice = "The logger `mlrt` has the details. Report it, unless the inputs were unusual."
    return Finding("fallback", fallback.critical, text, advice, _MIN_FALLBACK_SHARE)

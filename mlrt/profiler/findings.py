"""Picks the few things that explain most of a function's latency, and says what to try for each.

A finding's share is its time on the critical paths of all the calls, over all their time. So a slow
first call or a rare pause shows, although the median call has neither.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator

import attrs

from mlrt.formatting import duration, plural, share, short_location
from mlrt.profiler.kernel_groups import is_product
from mlrt.profiler.records import Call, Fallback, Subject, Totals, totals_of

_MAX_FINDINGS = 5
_MAX_CANDIDATES = 20
_MIN_SHARE = 0.05
_MIN_OVERHEAD_SHARE = 0.12  # Some of it is unavoidable, and some is the profiler's own.
_MIN_FALLBACK_SHARE = 0.01
_TAIL_FACTOR = 2  # A slowest call that took this many times the median needs an explanation.
_MIN_PAUSE_NS = 1_000_000  # Shorter collections are of young objects, often the profile's own.
_MIN_TAIL_NS = 1_000_000  # Cold caches explain less than this.
_OWN_WAIT_ADVICE = "Make it faster or cache it. The timeout of an `mlrt.try_call` bounds the wait."
_QUEUE_ADVICE = "Speed up the other end: the queue's producer or consumer, or the reader."
_DEVICE_ADVICE = {
    "xla.compile": "XLA compiles for each shape. Pad inputs to a few sizes, and `warm_up` those.",
    "xla.launch": "That is the device's own time. JAX's profiler can look inside a launch.",
    "xla.to_device": "Pass tensors that are on the device already. `explain` lists the transfers.",
    "xla.to_host": "`explain` says what needs it on the host. `keep_on_device` spares an output.",
}


@attrs.frozen
class Finding:
    """Something that took `ns` of the critical paths. `text` and `advice` are sentences."""

    kind: str
    ns: int
    text: str
    advice: str
    min_share: float = _MIN_SHARE
    kernels: Container[int | None] = ()  # Those that it is about. If none, its kind may be a part.

    def ns_in(self, call: Call) -> int:
        """Return its time on the critical path of one call, or 0 if spans cannot tell."""
        if self.kernels:
            return sum(x.end - x.start for x in call.path if x.kernel in self.kernels)
        is_part = self.kind not in ("io", "scheduling")  # Several findings share each of those.
        return sum(x.end - x.start for x in call.path if x.state == self.kind and is_part)


def findings_of(subject: Subject) -> list[Finding]:
    """Return the findings, the largest first. One that explains the slowest call is always kept."""
    totals = totals_of(subject)
    candidates = [
        *_runtime_findings(subject, totals),
        *_waiting_findings(subject, totals),
        *_kernel_findings(subject, totals),
        *(_fallback_finding(x, subject) for x in totals.fallbacks),
    ]
    kept = []
    for finding in sorted(candidates, key=lambda finding: -finding.ns)[:_MAX_CANDIDATES]:
        if tail := _about_slowest_call(finding, subject):
            kept.append(attrs.evolve(finding, text=f"{finding.text} {tail}"))
        elif finding.ns >= max(1, finding.min_share * totals.wall) and len(kept) < _MAX_FINDINGS:
            kept.append(finding)
    return kept


def _about_slowest_call(finding: Finding, subject: Subject) -> str:
    """Return a sentence if `finding` is why the slowest call took far longer than the median."""
    slowest, typical = subject.slowest, subject.typical
    if slowest is None or subject.totals is None:
        return ""
    excess = slowest.wall - typical.wall
    if slowest.wall < _TAIL_FACTOR * typical.wall or excess < _MIN_TAIL_NS:
        return ""
    if 2 * ((ns := finding.ns_in(slowest)) - finding.ns_in(typical)) <= excess:
        return ""
    portion = share(ns, slowest.wall)
    return f"That was {portion} of the slowest call, which took {duration(slowest.wall)}."


def _in_calls(subject: Subject, totals: Totals, part: str) -> str:
    """Say how long `part` took, and whether all calls had it or a few."""
    time, calls = totals.parts[part].total, totals.parts[part].calls
    if subject.calls == 1 or subject.totals is None:
        return f"for {duration(time)}"
    if 2 * calls > subject.calls:
        return f"for {duration(time / max(1, subject.calls))} in an average call"
    return f"for {duration(time)} in all, mostly in {calls:,} of the {subject.calls:,} calls"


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
    if (ns := parts.get("gc", 0)) and ns >= _MIN_PAUSE_NS * totals.parts["gc"].calls:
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
        "Threads slept between or inside built-in kernels. They waited for the GIL or, less often, "
        "for memory to be paged in.",
        "Move other Python work that keeps a thread busy to another process.",
        _MIN_OVERHEAD_SHARE,
    )
    causes = "starting calls, passing work between threads"
    if totals.overlapped:
        causes += ", waiting for a thread that ran other calls' Python code"
    text = f"Time passed between kernels: {causes}, and the profiler's own logging."
    if subject.unprofiled and subject.unprofiled < subject.typical.wall:
        with_profile, without = duration(subject.typical.wall), duration(subject.unprofiled)
        text += f" Without a profile, a call took {without} and not {with_profile}."
    yield Finding(
        "scheduling",
        parts["scheduling"] - totals.awaiting_gil,
        text,
        "Give each call, and each trip of a loop, more work.",
        _MIN_OVERHEAD_SHARE,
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
                _DEVICE_ADVICE.get(kernel.name, _OWN_WAIT_ADVICE if is_own else _QUEUE_ADVICE),
                kernels={index},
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
    computing = {index for index, kernel in enumerate(subject.kernels) if not kernel.waits}
    for index in sorted(computing & users):
        yield _user_kernel_finding(subject, totals, index)
    if in_numpy:
        yield _numpy_finding(subject, totals)
    # A kernel may have run natively at some shapes, and in NumPy at others.
    others = computing - users - (in_numpy - _kernels_of(totals, "native"))
    if others:
        yield _compute_finding(subject, totals, others)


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
            kernels={index},
        )
    typical = duration(subject.kernels[index].each.p50)
    text = f"Your kernel {name} typically took {typical}."
    advice = "Profile its Python code, or cache its results."
    return Finding("user_kernel", ns, text, advice, kernels={index})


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
        kernels=_kernels_of(totals, "numpy"),
    )


def _compute_finding(subject: Subject, totals: Totals, kernels: set[int]) -> Finding:
    by_name: Counter[str] = Counter()
    for index in sorted(kernels):
        by_name[subject.kernels[index].name] += totals.critical[index]
    ((name, name_ns),) = by_name.most_common(1)
    ns, text = by_name.total(), "Kernels were computing"
    portion = share(name_ns, ns)
    if totals.regions:
        ns = sum(region.critical for region in totals.regions if region.backend == "native")
        text = "Native code was computing"
    if totals.batch_members > totals.batch_turns:
        text += f", for batches of {_mean_batch(totals)} calls on average"
    advice = "Give it smaller inputs"
    if 2 * name_ns > by_name.total() and is_product(name):
        is_quantized = name.endswith(("_integer", "_quantized"))
        advice = f"Use smaller inputs, or a smaller{'' if is_quantized else ' or quantized'} model"
    text += f". The largest part of that, {portion}, was {name}."
    if subject.totals is None:
        text += " This older profile counts any time off the CPU as theirs."
    return Finding(
        "compute", ns, text, f"{advice}. Add workers if there are idle cores.", kernels=kernels
    )


def _fallback_finding(fallback: Fallback, subject: Subject) -> Finding:
    times = "once" if fallback.count == 1 else f"{fallback.count:,} times"
    times += f" in {plural(subject.calls, 'call')}"
    location, cause = short_location(fallback.location), fallback.cause
    if fallback.kind == "try_call":
        text = f"Attempts of the `try_call` at {location} were given up ({cause}), {times}."
        advice = "Repair what it tries, or give it a shorter timeout."
    elif fallback.kind == "batch":
        text = f"A batch at {location} failed, and its calls ran again alone, {times}."
        advice = "Reject bad requests before they are batched. `batch_statistics` counts these."
    else:
        text = f"Native code at {location} gave way to NumPy {times}: {cause}."
        advice = "The logger `mlrt` has the details. Report it, unless the inputs were unusual."
    return Finding("fallback", fallback.critical, text, advice, _MIN_FALLBACK_SHARE)

"""Compares prec's folded stacks with what a generated program is known to have done."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

OWN_FRAME = re.compile(r"thread_main|take_routes|(frame|caller|leaf)_\d+")
# A thread's CPU clock runs during a part of each switch that the switch records count as waiting.
SWITCH_NS = 2000
# The resolution of /proc/stat.
TICK_NS = 10_000_000
STRAY_MARGIN_NS = 100_000_000
RANGES_PER_THREAD = 3


def parse_folded(text: str) -> Iterator[tuple[list[str], int]]:
    for line in text.splitlines():
        stack, count = line.rsplit(" ", 1)
        yield stack.split(";"), int(count)


@dataclass
class StackScore:
    """Samples, or microseconds of waiting. A stack that is wrong is not counted as whole."""

    total: int = 0
    whole: int = 0
    inferred: int = 0
    wrong: int = 0


def score_stacks(folded: str, truth: dict[str, list[str]]) -> StackScore:
    """Judges every stack that holds a leaf.

    >>> truth = {"leaf_0": ["thread_main", "caller_0", "frame_0", "leaf_0"]}
    >>> score_stacks("[inferred];_start;main;thread_main;caller_0;frame_0;leaf_0;usleep 3", truth)
    StackScore(total=3, whole=3, inferred=3, wrong=0)
    >>> score_stacks("[cut: out of stack bytes];frame_0;leaf_0 2", truth)
    StackScore(total=2, whole=0, inferred=0, wrong=0)
    >>> [score_stacks(stack + ";leaf_0 1", truth).wrong for stack in [
    ...     "_start;thread_main;caller_1;frame_0", "_start;thread_main;caller_0;frame_0;frame_0",
    ...     "frame_0", "[cut: x];caller_1;frame_0", "[cut: x];qsort;frame_0"]]
    [1, 1, 1, 1, 1]
    """
    score = StackScore()
    for stack, count in parse_folded(folded):
        leaf = next((frame for frame in stack if frame in truth), None)
        if leaf is None:
            continue
        marks = [frame for frame in stack[: stack.index(leaf)] if frame.startswith("[")]
        frames = stack[len(marks) : stack.index(leaf) + 1]
        is_cut = any(mark.startswith("[cut") for mark in marks)
        expected = truth[leaf]
        # The C library's frames, and main, lie outside the program's own.
        outside, inside = frames[: -len(expected)], frames[-len(expected) :]
        is_right = inside == expected[-len(inside) :] and not any(map(OWN_FRAME.fullmatch, outside))
        score.total += count
        score.inferred += count * ("[inferred]" in marks)
        if not is_right or not (is_cut or outside):
            score.wrong += count
        elif not is_cut:
            score.whole += count
    return score


@dataclass
class Caller:
    """A `caller` line of fixtures/accuracy/waits.c."""

    tid: int
    name: str
    start: int
    end: int
    waited: int
    waits: int


@dataclass
class Mark:
    """A `mark` line of fixtures/accuracy/waits.c."""

    tid: int
    time: int
    waited: int
    waits: int
    stolen: int


@dataclass
class WaitScore:
    """Errors are signed shares of the truth."""

    caller_errors: dict[str, float]
    range_errors: list[float]
    stray_us: int
    unknown_us: int
    total_us: int


def error(measured_us: int, waited_ns: int, waits: int = 0, stolen_ns: int = 0) -> float:
    """How far a time lies outside what the program's clocks allow.

    >>> [error(us, 1_000_000, 50) for us in (800, 1000, 1100, 1300)]
    [-0.2, 0.0, 0.0, 0.2]
    """
    measured = measured_us * 1000
    least = waited_ns - (stolen_ns + TICK_NS if stolen_ns else 0)
    return (measured - min(max(measured, least), waited_ns + waits * SWITCH_NS)) / waited_ns


def time_under(folded: str, frames: set[str] | None = None) -> int:
    return sum(us for stack, us in parse_folded(folded) if frames is None or not frames.isdisjoint(stack))


def timestamp(ns: int) -> str:
    return f"{ns // 10**9}.{ns % 10**9:09}"


def score_waits(printed: str, report: Callable[[list[str]], str], rng: Random) -> WaitScore:
    """Judges each worker's callers, and some ranges of time. `report` gives folded stacks for some flags."""
    lines = [line.split() for line in printed.splitlines()]
    callers = [Caller(int(it[1]), it[2], *map(int, it[3:])) for it in lines if it[0] == "caller"]
    marks = [Mark(*map(int, it[1:])) for it in lines if it[0] == "mark"]
    score = WaitScore({}, [], 0, 0, 0)
    for tid in sorted({caller.tid for caller in callers}):
        own = [caller for caller in callers if caller.tid == tid]
        waits = report(["--tid", str(tid), "--view", "off-cpu"])
        score.total_us += time_under(waits)
        score.unknown_us += time_under(waits, {"[stack unknown]"})
        for caller in own:
            if caller.waited * 10 >= sum(it.waited for it in own):
                measured = time_under(waits, {caller.name})
                score.caller_errors[caller.name] = error(measured, caller.waited, caller.waits)

        own_marks = [mark for mark in marks if mark.tid == tid]
        for _ in range(RANGES_PER_THREAD):
            length = max(1, round(len(own_marks) * rng.uniform(0.07, 0.33)))
            first = rng.randrange(len(own_marks) - length)
            start, end = own_marks[first], own_marks[first + length]
            flags = ["--tid", str(tid), "--time", f"{timestamp(start.time)},{timestamp(end.time)}", "--view"]
            waits, wall = report([*flags, "off-cpu"]), report([*flags, "wall"])
            score.range_errors += [
                error(time_under(waits), end.waited - start.waited, end.waits - start.waits, end.stolen - start.stolen),
                error(time_under(wall), end.time - start.time),
            ]
            near = range(start.time - STRAY_MARGIN_NS, end.time + STRAY_MARGIN_NS)
            score.stray_us += time_under(wall, {it.name for it in own if it.end < near.start or it.start > near.stop})
    return score

"""Makes C programs with known stacks and waits. A seed always gives the same program."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

TEMPLATES = Path(__file__).resolve().parents[2] / "fixtures/accuracy"
KIB = 1024
# A record holds about 8,000 frames.
MAX_FRAMES = 4000


def spread(rng: Random, low: int, high: int) -> int:
    """A number from `low` to `high`, with each order of magnitude as likely as another."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def source(template: str, constants: dict[str, int], generated: list[str]) -> str:
    defines = [f"#define {name} {value:d}" for name, value in constants.items()]
    return "\n".join([*defines, (TEMPLATES / template).read_text(), *generated, ""])


@dataclass
class Route:
    """A caller, and what its leaf does in each call."""

    work_us: int
    sleep_us: int = 0
    every: int = 1
    frame_bytes: int = 16


@dataclass
class StackProgram:
    """The variable part of fixtures/accuracy/stacks.c."""

    frame_bytes: list[int]
    outer_depth: int
    inner_depth: int
    routes: list[Route]
    threads: int
    touch_pages: bool
    frame_pointers: bool
    seed: int
    # A recorder that shares the program's only CPU never sees it run.
    one_cpu: bool
    off_cpu: bool = False

    def frames(self, depth: int) -> list[str]:
        return [f"frame_{level % len(self.frame_bytes)}" for level in range(depth)]

    def stacks(self) -> dict[str, list[str]]:
        """The only stack that each leaf can have, outermost frame first."""
        outer = ["thread_main", *self.frames(self.outer_depth), "take_routes"]
        inner = self.frames(self.inner_depth)
        return {f"leaf_{i}": [*outer, f"caller_{i}", *inner, f"leaf_{i}"] for i in range(len(self.routes))}

    def source(self, duration_us: int) -> str:
        kinds = len(self.frame_bytes)
        lines = [f"FRAME(frame_{i}, frame_{(i + 1) % kinds}, {size})" for i, size in enumerate(self.frame_bytes)]
        for i, route in enumerate(self.routes):
            lines.append(f"ROUTE(caller_{i}, leaf_{i}, {route.frame_bytes}, {route.work_us}, {route.sleep_us})")
        table = ", ".join(f"{{caller_{i}, {route.every}}}" for i, route in enumerate(self.routes))
        lines.append(f"static const struct route routes[ROUTES] = {{{table}}};")
        constants = {
            "SEED": self.seed,
            "DURATION_US": duration_us,
            "OUTER_DEPTH": self.outer_depth,
            "INNER_DEPTH": self.inner_depth,
            "ROUTES": len(self.routes),
            "THREADS": self.threads,
            "TOUCH_PAGES": self.touch_pages,
        }
        return source("stacks.c", constants, lines)

    def __str__(self) -> str:
        depth = self.outer_depth + self.inner_depth
        size = depth * sum(self.frame_bytes) // len(self.frame_bytes) // KIB
        shape = f"{depth} frames, {size} KiB, {len(self.routes)} callers, {self.threads} threads"
        return shape + ", on one CPU with prec" * self.one_cpu


@dataclass
class Waits:
    """A caller that waits `times` times for `us` in each cycle, in `ask` or in `nap`."""

    function: str
    times: int
    us: int


@dataclass
class WaitProgram:
    """The variable part of fixtures/accuracy/waits.c: each worker's phases, and each phase's callers."""

    workers: list[list[list[Waits]]]
    frame_pointers: bool

    def source(self, duration_us: int) -> str:
        lines: list[str] = []
        table = []
        for worker, phases in enumerate(self.workers):
            for ordinal, phase in enumerate(phases, 1):
                for waits in phase:
                    name = f"caller_{len(lines)}"
                    lines.append(f"CALLER({name}, {waits.function}, {waits.times}, {waits.us})")
                    table.append(f'    {{"{name}", {name}, {worker}, {duration_us * ordinal // len(phases)}}},')
        constants = {"DURATION_US": duration_us, "CALLERS": len(table), "WORKERS": len(self.workers)}
        return source("waits.c", constants, [*lines, "static struct caller callers[CALLERS] = {", *table, "};"])

    def __str__(self) -> str:
        def cycle(phase: list[Waits]) -> str:
            return " + ".join(f"{it.times} x {it.function} {it.us} us" for it in phase)

        return "; beside ".join(", then ".join(map(cycle, phases)) for phases in self.workers)


Program = StackProgram | WaitProgram


def with_stack(rng: Random, size: int, routes: list[Route]) -> StackProgram:
    """A program with about `size` bytes between the routes' callers and their leaves."""
    largest = min(size // 2, rng.choice([256, 2 * KIB, 8 * KIB, 100 * KIB]))
    smallest = max(16, largest // 16, size // MAX_FRAMES)
    frame_bytes = [spread(rng, smallest, max(smallest, largest)) for _ in range(rng.randint(1, 4))]
    depth = math.ceil(size * len(frame_bytes) / sum(frame_bytes))
    # With frames of one size, the callers put everything below them at the same addresses.
    if rng.random() < 0.2:
        for route in routes:
            route.frame_bytes = spread(rng, 16, KIB)
    return StackProgram(
        frame_bytes,
        outer_depth=spread(rng, 1, max(1, depth // 2)),
        inner_depth=depth,
        routes=routes,
        threads=rng.choice([1, 1, 1, 2, 4]),
        touch_pages=rng.random() < 0.7,
        frame_pointers=rng.random() < 0.3,
        seed=rng.getrandbits(31),
        one_cpu=rng.random() < 0.5,
    )


def deep_size(rng: Random) -> int:
    return spread(rng, 70 * KIB, 2048 * KIB)


def shallow(rng: Random) -> Program:
    routes = [Route(spread(rng, 50, 50_000), rng.choice([0, 0, 1000])) for _ in range(rng.randint(2, 6))]
    program = with_stack(rng, spread(rng, KIB, 16 * KIB), routes)
    # The kernel would otherwise copy less than the whole stack.
    program.touch_pages = True
    return program


def deep_steady(rng: Random) -> Program:
    return with_stack(rng, deep_size(rng), [Route(spread(rng, 300_000, 1_000_000)) for _ in range(rng.randint(2, 4))])


def deep_alternating(rng: Random) -> Program:
    period = spread(rng, 200, 100_000)
    routes = [Route(spread(rng, period // 4, period)) for _ in range(rng.randint(2, 8))]
    return with_stack(rng, deep_size(rng), routes)


def deep_event_loop(rng: Random) -> Program:
    period, duty = spread(rng, 1000, 50_000), spread(rng, 3, 50) / 100
    routes = [Route(0, sleep_us=round(period * (1 - duty))), Route(round(period * duty))]
    return with_stack(rng, deep_size(rng), routes)


def deep_rare_caller(rng: Random) -> Program:
    work = spread(rng, 100, 2000)
    rare = [Route(work, every=spread(rng, 20, 300)) for _ in range(rng.randint(1, 3))]
    return with_stack(rng, deep_size(rng), [Route(work), *rare])


def deep_sleeps(rng: Random) -> Program:
    routes = [Route(spread(rng, 20, 1000), spread(rng, 1000, 100_000)) for _ in range(rng.randint(2, 4))]
    program = with_stack(rng, deep_size(rng), routes)
    program.off_cpu = True
    return program


def storm_cycle(rng: Random) -> list[Waits]:
    """Many short waits and a few longer ones, each caller with a like share of the time."""
    # Sampling at a fixed period goes wrong when the cycle is as long, and such periods are primes or powers of two.
    length = rng.choice([rng.randint(5, 300), rng.choice([16, 31, 32, 61, 64, 97, 122, 127, 128])])
    counts = [spread(rng, 1, length // 4) for _ in range(rng.randint(1, 3))]
    short_us = rng.choice([0, 2, 5, 20])
    many = Waits("ask", length - sum(counts), short_us)
    budget = many.times * (short_us + 3)
    return [many, *(Waits("ask", count, round(budget * rng.uniform(0.2, 1.5) / count)) for count in counts)]


def storm(rng: Random) -> Program:
    return WaitProgram([[storm_cycle(rng)] for _ in range(rng.choice([1, 1, 2]))], rng.random() < 0.3)


def storm_phases(rng: Random) -> Program:
    return WaitProgram([[storm_cycle(rng) for _ in range(rng.randint(2, 4))]], rng.random() < 0.3)


def naps(rng: Random, shortest_us: int, longest_us: int) -> list[list[Waits]]:
    us = spread(rng, shortest_us, longest_us)
    return [[Waits("nap", 1, spread(rng, us, 2 * us))] for _ in range(rng.randint(3, 5))]


def naps_beside_storm(rng: Random) -> Program:
    return WaitProgram([naps(rng, 200, 4000), [[Waits("ask", 100, 0)]]], rng.random() < 0.3)


def quiet_naps(rng: Random) -> Program:
    return WaitProgram([naps(rng, 1000, 40_000) for _ in range(rng.randint(1, 3))], rng.random() < 0.3)


FAMILIES: dict[str, Callable[[Random], Program]] = {
    "shallow": shallow,
    "deep, steady": deep_steady,
    "deep, alternating": deep_alternating,
    "deep, event loop": deep_event_loop,
    "deep, rare caller": deep_rare_caller,
    "deep, sleeping": deep_sleeps,
    "storm": storm,
    "storm in phases": storm_phases,
    "naps beside a storm": naps_beside_storm,
    "naps": quiet_naps,
}


def generate(seed: int) -> tuple[str, Program]:
    """The seed's family, which its last digit gives, and its program."""
    family = list(FAMILIES)[seed % len(FAMILIES)]
    return family, FAMILIES[family](Random(seed))

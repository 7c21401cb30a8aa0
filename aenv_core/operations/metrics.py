"""A server's metrics for Prometheus. No metric names a key, a sandbox or a sandbox's label."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import cast

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric, Sample
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from aenv_core.model.record import Ending, Problem, Record
from aenv_core.model.sandbox import LifecycleEvent
from aenv_core.peers.calls import Peers

_NOT_ADDED_UP = ("_created", "_start_time_seconds", "_max_fds")
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)


@dataclass(frozen=True, eq=False)
class _Gauge(Collector):
    name: str
    about: str
    label: str | None
    read: Callable[[], float | Mapping[str, float]]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily(self.name, self.about, labels=[self.label] if self.label else [])
        if isinstance(values := self.read(), Mapping):
            for name, value in values.items():
                family.add_metric([name], value)
        else:
            family.add_metric([], values)
        yield family


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("http_requests", "Replies begun.", "target", "status")

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"aenv_{name}", about, labels, registry=self._registry)

    def gauge(
        self,
        name: str,
        about: str,
        read: Callable[[], float | Mapping[str, float]],
        label: str | None = None,
    ) -> None:
        """Add a gauge. With a `label`, `read` returns a figure for each value of that label."""
        self._registry.register(_Gauge(f"aenv_{name}", about, label, read))

    async def render(self) -> bytes:
        return generate_latest(self._registry)


@dataclass(frozen=True, eq=False)
class _Sum(Collector):
    """The metrics of several workers as one."""

    by_worker: Iterable[Iterable[Metric]]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        samples: dict[str, dict[object, Sample]] = defaultdict(dict)
        for family in chain.from_iterable(self.by_worker):
            families.setdefault(family.name, family)
            for sample in family.samples:
                key = sample.name, *sample.labels.items()
                if other := samples[family.name].get(key):
                    combine = min if sample.name.endswith(_NOT_ADDED_UP) else sum
                    sample = sample._replace(value=combine([sample.value, other.value]))
                samples[family.name][key] = sample
        for name, family in families.items():
            (total := copy(family)).samples = list(samples[name].values())
            yield total


class NodeMetrics(Metrics):
    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers
        peers.offer("metrics.collect", self._collect)
        peers.offer("metrics.render", self._render_all)
        self._rendering = asyncio.Lock()
        self._last_counts: dict[int, tuple[int, list[Metric]]] = {}
        """By a worker's number: its pid, and its counters when they were last read."""
        self._lost_counts: list[Metric] = []
        self._events = self._counter("sandbox_events", "Changes of state.", "kind")
        self._endings = self._counter("sandbox_endings", "Why sandboxes ended.", "ending")
        self._problems = self._counter(
            "sandbox_problems", "Ended sandboxes that had each problem.", "problem", "fault"
        )
        self.start_seconds = Histogram(
            "aenv_sandbox_start_seconds",
            "From a create until its sandbox runs.",
            ["started_by"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        # The series start at zero, or Prometheus' `increase` would miss the first count.
        for ending in Ending:
            self._endings.labels(ending)
        for problem in Problem:
            self._problems.labels(problem, problem.fault)

    async def _collect(self) -> tuple[int, list[Metric]]:
        return os.getpid(), list(self._registry.collect())

    async def render(self) -> bytes:
        return cast(bytes, await self._peers.on_main("metrics.render"))

    async def _render_all(self) -> bytes:
        """A lost worker's counts stay in the sum: Prometheus takes any fall for a reset to 0."""
        async with self._rendering:
            present = await self._peers.ask_others("metrics.collect")
            for number, (pid, families) in present.items():
                if (last := self._last_counts.get(number)) and last[0] != pid:
                    self._lost_counts = list(_Sum([self._lost_counts, last[1]]).collect())
                self._last_counts[number] = pid, [one for one in families if one.type != "gauge"]
        by_worker = [*(self._last_counts | present).values(), await self._collect()]
        registry = CollectorRegistry()
        registry.register(_Sum([*(each for _, each in reversed(by_worker)), self._lost_counts]))
        return generate_latest(registry)

    def note_event(self, event: LifecycleEvent) -> None:
        self._events.labels(event.kind.replace(" ", "_")).inc()

    def note_end(self, record: Record) -> None:
        self._endings.labels(record.ending).inc()
        for problem in record.problems:
            self._problems.labels(problem, problem.fault).inc()

"""Takes measures one after another, and goes on after one has failed."""

import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.description import SCRATCH, describe_vmm
from benchmarks.host import say
from benchmarks.needs import why_left_out
from benchmarks.report import Row, write_json
from benchmarks.report_file import Outcome, ReportFile
from tests.support.server import Server

Measure = Callable[[Bench], Iterable[Row]]


@contextmanager
def open_bench(scale: float) -> Iterator[Bench]:
    with Server() as server, tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        yield Bench(server, Path(folder), scale)


class Runner:
    def __init__(
        self, measures: Mapping[str, Measure], report: ReportFile, json_path: Path | None = None
    ) -> None:
        self._waiting = dict(measures)
        self._report = report
        self._json_path = json_path

    def run(self, new_bench: Callable[[], AbstractContextManager[Bench]]) -> bool:
        """Returns whether nothing failed. However the run ends, the report is up to date."""
        try:
            while self._waiting:
                self._on_one_server(new_bench)
        finally:
            self._save()
        return all(outcome.state != "failed" for outcome in self._report.outcomes.values())

    def _on_one_server(self, new_bench: Callable[[], AbstractContextManager[Bench]]) -> None:
        """Ends at a failure, since what the measure has left running would spoil the next."""
        has_started = False
        try:
            with new_bench() as bench:
                has_started = True
                self._report.facts["VMM"] = describe_vmm(bench.vmm)
                self._leave_out(bench.vmm)
                while self._waiting and self._take(bench, next(iter(self._waiting))):
                    pass
        except Exception as error:
            traceback.print_exc()
            step = "the server's teardown" if has_started else "the server's start"
            self._report.outcomes.setdefault(step, Outcome()).fail(error)
            if not has_started:
                self._waiting.clear()

    def _leave_out(self, vmm: str) -> None:
        """Done before the first measure, so that the user can still stop and install a tool."""
        for name in list(self._waiting):
            if reason := why_left_out(name, vmm):
                say(f"{name} is left out: {reason}")
                self._report.outcomes[name] = Outcome("left out", [reason])
                del self._waiting[name]

    def _take(self, bench: Bench, name: str) -> bool:
        say(name)
        measure, outcome = self._waiting.pop(name), self._report.outcomes[name]
        outcome.state, bench.busy_waits, bench.remarks = "interrupted", 0, outcome.remarks
        try:
            self._save()
            bench.restart()
            for row in measure(bench):
                doubt = " (BUSY HOST)" if bench.busy_waits else ""
                marked = replace(row, measure=row.measure + doubt)
                print(marked, flush=True)  # first, so that a row that cannot be shown is not kept
                outcome.rows.append(marked)
        except Exception as error:
            traceback.print_exc()
            say(f"{name} failed. The server's log ends:\n{bench.server.log()[-3000:]}")
            outcome.fail(error)
            return False
        outcome.state = "done"
        if bench.busy_waits:
            bench.remark(
                f"unreliable, since {bench.busy_waits} waits for a quiet host were in vain"
            )
        return True

    def _save(self) -> None:
        self._report.write()
        write_json(self._json_path, self._report.rows)

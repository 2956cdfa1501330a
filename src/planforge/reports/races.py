"""The candidates of each auto variant, as the report lists and plots them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from planforge.reports.columns import rows_of
from planforge.reports.row import Row
from planforge.reports.subjects import Subject
from planforge.steps.accuracy import AccuracyStep
from planforge.steps.auto.tune import CandidateFacts, TuneFacts, result_of
from planforge.steps.convert import ConvertStep
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineStep
from planforge.store.manifest import Manifest, Slot
from planforge.store.store import Store


@dataclass(frozen=True)
class RaceView:
    slot: Slot
    candidates: list[tuple[CandidateFacts, Row | None]]
    """A candidate that was judged has a row, with its time in the race. No such row is in the table."""

    @property
    def rows(self) -> list[Row]:
        return [row for _, row in self.candidates if row]


def races_of(store: Store, subjects: list[Subject]) -> Iterator[RaceView]:
    for subject in subjects:
        if (race := subject.race) and EngineStep in subject.results:
            listed = TuneFacts.of(race).candidates
            yield RaceView(subject.slot, [(each, _row(store, subject.slot, race, each)) for each in listed])


def _row(store: Store, slot: Slot, race: Manifest, candidate: CandidateFacts) -> Row | None:
    kinds: tuple[type[Step], ...] = (ConvertStep, EngineStep, AccuracyStep)
    results = {kind: result for kind in kinds if (result := result_of(store, race, candidate.name, kind))}
    if len(results) < len(kinds):
        return None
    name = candidate.name + " (chosen)" * candidate.chosen
    (row,) = rows_of(Subject(slot._replace(variant=name), str(candidate.precision), results))
    return replace(row, compute_p50_ms=candidate.latency_ms)

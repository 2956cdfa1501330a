"""Building, judging and racing the candidates of `precision: auto`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from planforge.datasets.sources import counted
from planforge.runtime.errors import InputError, PlanforgeError, TransientError, UnreachableError
from planforge.runtime.messages import Race, RaceTime
from planforge.steps.accuracy import AccuracyFacts, verdict_of
from planforge.steps.auto.candidates import BEST_LEVEL, FP16, CandidatePlan
from planforge.steps.auto.guide import ProfiledEngine, slower_quantized
from planforge.steps.auto.tune import CandidateFacts, CandidateVerdict, TuneFacts, TuneStep
from planforge.steps.convert import ConvertFacts, summary_of
from planforge.steps.core.context import StepContext, StepResult
from planforge.steps.core.step import Step, with_ancestors
from planforge.steps.engine import EngineFacts, graph_id, layers_of
from planforge.store.manifest import CANDIDATE, CHOSEN_FILE, Manifest

_MOST_SECONDS_EACH = 1.0


@dataclass(eq=False)
class Entrant:
    """A candidate, and how far it got."""

    candidate: CandidatePlan
    results: dict[str, Manifest] = field(default_factory=dict)
    """By the kind of step."""
    verdict: CandidateVerdict = "skipped"
    objection: str = ""
    """Why it may not win."""
    error: PlanforgeError | None = None

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def sha256(self) -> str:
        return self.results["engine"].outputs["engine"]

    @property
    def lifted(self) -> int:
        return ConvertFacts.of(self.results["graph"]).lifted

    @property
    def is_built(self) -> bool:
        return self.verdict not in ("dropped", "skipped")


class Tournament:
    def __init__(self, context: StepContext, step: TuneStep) -> None:
        self._context, self._step, self._store = context, step, context.store
        self._deadline = time.monotonic() + 60 * step.config.minutes
        self._has_gpu = bool(step.config.device.gpu)
        self._entrants: dict[str, Entrant] = {}
        self._times: dict[str, RaceTime] = {}
        """By the engine's SHA-256, from the latest race."""

    def result(self) -> StepResult:
        for candidate in self._candidates():
            if candidate.name not in self._entrants:
                self._enter(candidate)
        winner = self._leader() or self._nearest_miss()
        engine, graph = winner.results["engine"], self._graph_of(winner)
        listed = tuple(self._facts(entrant, winner) for entrant in self._entrants.values())
        self._context.reporter.log("info", next(f"chose {e.name}: {e.reason}" for e in listed if e.chosen))
        facts = TuneFacts(
            candidates=listed,
            chosen=winner.name,
            base=winner.candidate.base,
            refinement=winner.candidate.refinement,
            graph=graph.id,
            engine=engine.id,
        )
        made = graph.outputs | engine.outputs
        return StepResult(facts, {CHOSEN_FILE + role: self._store.objects.path(made[role]) for role in made})

    def _candidates(self) -> Iterator[CandidatePlan]:
        """Each is entered before the next is asked for, so the later ones follow from the results so far."""
        planned = self._step.contenders
        yield from self._last_winner()
        yield from (each for each in planned if not each.is_long_shot)
        yield from self._unlifted()
        yield from self._guided()
        yield from planned
        if not self._leader():
            yield self._step.fallback
        yield from self._at_best_level()

    def _last_winner(self) -> Iterator[CandidatePlan]:
        if self._has_gpu and (last := self._store.head(self._step.slot)):
            won = TuneFacts.of(last)
            level = won.refinement.optimization_level if self._may_raise_level else None
            for each in self._step.contenders:
                if each.name == won.base and level == won.refinement.optimization_level:
                    yield each if won.chosen == won.base else each.refined(won.chosen, won.refinement)

    def _unlifted(self) -> Iterator[CandidatePlan]:
        """The search keeps a margin for samples that it has not seen, so its lifts may not all be needed."""
        searched = [
            each
            for each in self._passing()
            if each.name == each.candidate.base and each.candidate.graph.config.search and each.lifted
        ]
        for entrant in self._by_speed(searched) if self._has_gpu else ():
            for candidate in self._refined(entrant, "unlifted", unlifted=True):
                trial = Entrant(candidate)
                if not self._make(trial, candidate.graph) or trial.lifted < entrant.lifted:
                    yield candidate

    def _guided(self) -> Iterator[CandidatePlan]:
        """The best INT8 engine, without the stretches of layers that FP16 runs faster."""
        half = self._entrants.get(FP16)
        quantized = [
            each
            for each in self._built()
            if EngineFacts.of(each.results["engine"]).precision == "int8"
            and not each.candidate.refinement.keep_fp16
        ]
        quantized = self._by_speed(quantized) if self._step.model.needs_ranges("int8") else []
        if not (half and half.is_built and quantized):
            return
        best = min(quantized, key=lambda each: each.verdict != "pass")
        costs = summary_of(self._store, self._graph_of(best)).costs
        if nodes := slower_quantized(costs, self._profiled(half), self._profiled(best)):
            self._context.reporter.log(
                "info", f"FP16 is faster for {counted(len(nodes), 'layers')} of {best.name}"
            )
            yield from self._refined(best, "guided", keep_fp16=tuple(nodes))

    def _at_best_level(self) -> Iterator[CandidatePlan]:
        leader = self._leader() if self._may_raise_level else None
        if leader and leader.candidate.spec.settings.optimization_level != BEST_LEVEL:
            yield from self._refined(leader, f"level{BEST_LEVEL}", optimization_level=BEST_LEVEL)

    @property
    def _may_raise_level(self) -> bool:
        config = self._step.config
        has_levels = config.device.runtime == "rtx" or config.device.release >= (8, 6)
        return self._has_gpu and has_levels and config.options.optimization_level is None

    def _refined(self, entrant: Entrant, suffix: str, **changes: Any) -> Iterator[CandidatePlan]:
        own, name = entrant.candidate, f"{entrant.name}-{suffix}"
        refinement = replace(own.refinement, **changes)
        tried = [(each.candidate.base, each.candidate.refinement) for each in self._entrants.values()]
        if (own.base, refinement) not in tried:  # as the last winner, which may also have its name
            yield own.refined(f"{name}-2" if name in self._entrants else name, refinement)

    def _enter(self, candidate: CandidatePlan) -> None:
        is_safe_choice = candidate.name == FP16 or candidate is self._step.fallback
        is_needed = not self._entrants or (is_safe_choice and not self._leader())
        entrant = self._entrants[candidate.name] = Entrant(candidate)
        try:
            candidate.check.planned()
            if not self._make(entrant, candidate.engine, is_needed):
                minutes = self._step.config.minutes
                entrant.objection = f"it was not built, since `tune.minutes: {minutes:g}` had passed"
                return
            self._run(entrant, candidate.check)
        except (TransientError, UnreachableError):
            raise
        except PlanforgeError as error:
            is_built = "engine" in entrant.results
            if is_built and isinstance(error, InputError) and not self._built():
                raise  # about the validation data, which every candidate would meet
            self._drop(entrant, "check" if is_built else "build", error)
            return
        self._judge(entrant)

    def _drop(self, entrant: Entrant, stage: str, error: PlanforgeError) -> None:
        entrant.verdict, entrant.error, entrant.objection = "dropped", error, f"its {stage} failed: {error}"
        self._context.reporter.log("warning", f"{entrant.name} is dropped, since {entrant.objection}")

    def _make(self, entrant: Entrant, last: Step, is_needed: bool = False) -> bool:
        """False if the time ran out first. What is stored takes none."""
        shared = with_ancestors(*self._step.needs.values())
        return all(
            self._run(entrant, step, may_run=is_needed or time.monotonic() < self._deadline)
            for step in with_ancestors(last)
            if step not in shared
        )

    def _run(self, entrant: Entrant, step: Step, may_run: bool = True) -> bool:
        fetch = self._context.candidates.run if may_run else self._context.candidates.stored
        if result := fetch(f"{entrant.name}:{step.kind}", step):
            entrant.results[step.kind] = result
        return result is not None

    def _judge(self, entrant: Entrant) -> None:
        check = AccuracyFacts.of(entrant.results["accuracy"])
        entrant.verdict, entrant.objection = check.verdict or "unjudged", "; ".join(check.failures)
        if revoked := self._context.candidates.revoked_behind(entrant.results["engine"]):
            entrant.verdict = "fail"
            entrant.objection = f"{'; '.join(revoked)}, and building again gave the same bytes"

    def _built(self) -> list[Entrant]:
        return [each for each in self._entrants.values() if each.is_built]

    def _passing(self) -> list[Entrant]:
        """Where nothing can be judged, nothing is vetoed."""
        return [each for each in self._entrants.values() if each.verdict in ("pass", "unjudged")]

    def _leader(self) -> Entrant | None:
        self._race()
        return min(self._passing(), key=lambda each: self._latency(each) or 0, default=None)

    def _by_speed(self, entrants: Sequence[Entrant]) -> list[Entrant]:
        """Those that the race does not drop, the fastest first."""
        if entrants:
            self._race()
        return sorted((each for each in entrants if each.is_built), key=lambda each: self._latency(each) or 0)

    def _nearest_miss(self) -> Entrant:
        """Its accuracy check then fails the build, and says by how much."""
        if built := self._built():
            return max(built, key=lambda each: verdict_of(self._store, each.results["accuracy"]).margin)
        errors = {each.name: each.error for each in self._entrants.values() if each.error}
        first = next(iter(errors.values()))
        if len(set(map(str, errors.values()))) == 1:
            raise first
        listed = "".join(f"\n  {name}: {error}" for name, error in errors.items())
        raise (InputError if isinstance(first, InputError) else PlanforgeError)(
            f"No candidate works:{listed}"
        )

    def _race(self) -> None:
        """Time all the engines again if one is new, since only times from one race compare."""
        engines = {each.sha256: each.name for each in self._built()}
        if not self._has_gpu or engines.keys() <= self._times.keys():
            return
        times = self._timed(engines.values())
        if not isinstance(times, PlanforgeError):
            self._times = dict(zip(engines, times, strict=True))
            return
        # An engine that passed its check can still crash in a CUDA graph. Alone, each shows whether it does.
        alone = {sha256: self._timed([name]) for sha256, name in engines.items()}
        faults = {sha256: each for sha256, each in alone.items() if isinstance(each, PlanforgeError)}
        if not faults:
            raise times
        for entrant in self._built():
            if entrant.sha256 in faults:
                self._drop(entrant, "race", faults[entrant.sha256])
        self._race()

    def _timed(self, names: Iterable[str]) -> tuple[RaceTime, ...] | PlanforgeError:
        """The candidates' times in one race, or an error that their engines may have caused."""
        config = self._step.config
        plans = tuple(
            replace(config.plan(self._context, f"{CANDIDATE}{name}:engine"), dla_core=config.dla_core)
            for name in names
        )
        request = Race(plans, config.shapes[0], self._samples, min(config.seconds, _MOST_SECONDS_EACH))
        try:
            return self._context.call(request)
        except (TransientError, UnreachableError):
            raise
        except PlanforgeError as error:
            return error

    @cached_property
    def _samples(self) -> Path | None:
        return self._step.benchmark.sample_file(self._context)

    def _latency(self, entrant: Entrant) -> float | None:
        return self._times[entrant.sha256].milliseconds if self._has_gpu and entrant.is_built else None

    def _profiled(self, entrant: Entrant) -> ProfiledEngine:
        timed = self._times[entrant.sha256]
        layers = layers_of(self._store, entrant.results["engine"])
        return ProfiledEngine(layers, timed.layers, timed.milliseconds)

    def _graph_of(self, entrant: Entrant) -> Manifest:
        """The graph that was built, which is another if the engine fell back to the other typing."""
        engine = entrant.results["engine"]
        fell_back = engine.needed != engine.parents.keys()
        return self._store.manifest(graph_id(engine)) if fell_back else entrant.results["graph"]

    def _facts(self, entrant: Entrant, winner: Entrant) -> CandidateFacts:
        engine = entrant.results.get("engine")
        return CandidateFacts(
            name=entrant.name,
            verdict=entrant.verdict,
            chosen=entrant is winner,
            reason=self._reason(entrant, winner),
            latency_ms=self._latency(entrant),
            precision=EngineFacts.of(engine).precision if engine else None,
            sha256=entrant.sha256 if engine else None,
        )

    def _reason(self, entrant: Entrant, winner: Entrant) -> str:
        if entrant is winner and entrant.verdict == "fail":
            return f"none passed, and it came nearest: {entrant.objection}"
        if entrant is winner and self._has_gpu:
            return "it is the fastest that passed"
        if entrant is winner:
            return "there is no GPU to race on" + ", and FP16 did not pass" * (entrant.name != FP16)
        if entrant.objection:
            return entrant.objection
        if entrant.sha256 == winner.sha256:
            return f"it is the same engine as {winner.name}"
        ratio = (self._latency(entrant) or 1) / (self._latency(winner) or 1)
        if ratio < 1.1:
            return f"it takes {ratio - 1:.1%} longer than {winner.name}"
        return f"it takes {ratio:.2f} times as long as {winner.name}"

"""A released model beside today's project: whether its score still holds, and how to run it as it was."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from planforge.datasets.inputs import Input
from planforge.datasets.labels.classes import plain_name
from planforge.datasets.listing import TOKENIZER
from planforge.datasets.settings import ImageSettings
from planforge.planning.planner import Planner
from planforge.releases.deploy.compatibility import why_unloadable
from planforge.releases.release import Release
from planforge.releases.tasks import decode_digests, task_from_record, task_record
from planforge.runtime.errors import InputError
from planforge.runtime.messages import Plugin
from planforge.sources.files import Listing, Selection, contents_digest
from planforge.steps.accuracy import AccuracyStep, could_run_on_cpu
from planforge.steps.core import revisions
from planforge.steps.core.keys import canonical, keyed
from planforge.steps.core.records import inputs_of, revisions_of
from planforge.steps.core.step import Step
from planforge.steps.engine import EngineConfig, EngineStep, graph_id
from planforge.steps.rescore import ReleasedModel, RescoreConfig, RescoreStep
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Manifest
from planforge.tasks.settings import TaskSettings
from planforge.tasks.table import Task


class Incumbent:
    """`today` is the accuracy check of the engine that would replace it."""

    def __init__(self, planner: Planner, release: Release, today: AccuracyStep) -> None:
        self.member = release.models[today.model.name]
        self._planner, self._store, self._today = planner, planner.store, today
        self._home = planner.project.path.parent
        self._check = self._store.manifest(self.member.check_manifest)
        self._engine = self._store.manifest(self.member.engine_manifest)

    def is_same_as(self, current: Mapping[type[Step], Manifest]) -> bool:
        """Whether these results are of the same engine, fed and decoded in the same way."""
        check, task = current[AccuracyStep], task_record(self._today.model.task, self._home)
        then, now = (canonical(keyed(inputs_of(each))) for each in (self._check, check))
        reads_alike = not self.member.task or (
            self.member.task == task and decode_digests(self._check) == decode_digests(check)
        )
        return self.member.sha256 == current[EngineStep].outputs["engine"] and then == now and reads_alike

    def comparable_score(self, task: Task) -> float | None:
        """Its recorded score, if running it on today's validation set would only repeat that."""
        is_comparable = (
            self._listing is not None
            and contents_digest(self._listing) == self._samples.digest
            and self._check.recipe == AccuracyStep.recipe
            and set(self._revisions) <= revisions_of(self._check)
            and (self.member.check.basis == "measured" or not self._runs_on_gpu)
        )
        return self._recorded(task) if is_comparable else None

    def rescore_step(self, task: Task) -> RescoreStep:
        """Raises InputError with the reason if it cannot be run, or its score would mean nothing."""
        today, measured, built = self._today, self._runs_on_gpu, EngineConfig.of(self._engine)
        if not (measured or could_run_on_cpu(self._check)):
            raise InputError("its graph has plugins, and the target has no GPU that can load its engine")
        parents = {"engine": self._engine, "graph": self._store.manifest(graph_id(self._engine))}
        runs = parents["engine" if measured else "graph"].outputs
        if self._planner.revocations.by_digest.keys() & set(runs.values()):
            raise InputError("it was revoked")
        if self._listing and _tokenizer(self._listing) not in (
            None,
            _tokenizer(today.datasets["validation"].listing),
        ):
            raise InputError("today's `tokenizer` is not its own")
        settings, files = self._task(task)
        self._require_same_numbering(settings)
        config = RescoreConfig(
            revisions=self._revisions,
            device=today.config.device,
            libraries=built.libraries,
            plugins=self._plugins(),
            dla_core=self.member.dla_core,
            runs=runs,
            measured=measured,
            inputs=self._inputs,
            task=settings,
            recorded=self._recorded(task),
        )
        slot = today.slot._replace(kind=RescoreStep.kind, variant=self.member.variant)
        return RescoreStep(today.model, slot, ReleasedModel(config, parents, files), self._samples)

    def _recorded(self, task: Task) -> float | None:
        score = self.member.check.on_labels
        return score[1] if score and score[0] == task else None

    @cached_property
    def _samples(self) -> Selection:
        """Today's validation set, with its class folders numbered as the released model numbers them."""
        task = task_from_record(self.member.task, self._home) if self.member.task else None
        return self._today.model.validation_data(task)[1] or self._today.datasets["validation"]

    @cached_property
    def _listing(self) -> Listing | None:
        record = self._check.datasets.get("validation")
        return self._store.records.get(record) if record else None

    @cached_property
    def _inputs(self) -> tuple[Input, ...]:
        """A manifest spells out the default `image` of every input, even of one that takes arrays."""
        stored = inputs_of(self._check)
        return tuple(replace(each, image=None) if each.image == ImageSettings() else each for each in stored)

    @cached_property
    def _revisions(self) -> tuple[str, ...]:
        samples = self._today.datasets["validation"]
        return tuple(revisions.of_samples(self._planner.sources, samples, self._inputs))

    @cached_property
    def _runs_on_gpu(self) -> bool:
        """After an upgrade of TensorRT, the engine may no longer load."""
        built, device = EngineConfig.of(self._engine), self._today.config.device
        return bool(device.gpu) and not any(why_unloadable(built.device, built.options, device))

    def _task(self, task: Task) -> tuple[TaskSettings, dict[str, HashedFile]]:
        """Its settings and its `decode` function's files. One that named no task is read by today's."""
        model = self._today.model
        if not self.member.task:
            settings = model.task or TaskSettings(type="classify")
            return settings, model.decode_files(settings)
        settings = task_from_record(self.member.task, self._home)
        if settings.task != task:
            raise InputError(f"its task is {settings.type}")
        if not settings.decode:
            return settings, {}
        wanted = decode_digests(self._check)
        moved = [model.task.decode.file] if model.task and model.task.decode else []
        for path in (settings.decode.file, *moved):
            with suppress(InputError):
                decode = settings.decode.model_copy(update={"file": path})
                files = model.decode_files(found := settings.model_copy(update={"decode": decode}))
                if sorted(file.sha256 for file in files.values()) == wanted:
                    return found, files
        raise InputError(f"its `decode` function {settings.decode} has changed or is gone")

    def _require_same_numbering(self, settings: TaskSettings) -> None:
        """Under other numbers its right answers would count as wrong, and flatter any retrain."""
        samples, task = self._samples, self._today.model.task
        if settings.type == "classify" and (problem := samples.samples[0].label_problem):
            raise InputError(f"today's labels do not fit it: {problem}")
        then, now = settings.class_names, task.class_names if task else ()
        folders = {plain_name(each.class_folder) for each in samples.samples if each.class_folder}
        labels_may_name_classes = samples.labels and (samples.labels.shared or samples.labels.tags)
        by_name = labels_may_name_classes or (folders and folders <= set(map(plain_name, then)))
        moved = [] if by_name else [name for name in then if name in now]
        if any(then.index(name) != now.index(name) for name in moved) or (
            self._listing and _is_renumbered(self._listing, samples.listing)
        ):
            raise InputError("today's labels do not fit it: they number the classes differently")

    def _plugins(self) -> tuple[Plugin, ...]:
        """The store's copies, but for those that the target holds itself."""
        on_target = self._planner.devices.require(self._today.plan.target).files
        for each in self.member.plugins:
            if self._runs_on_gpu and each.on_target and on_target.get(each.library) != each.sha256:
                raise InputError(f"its plugin library {each.library} has changed, or is no longer named")
        return tuple(
            Plugin(each.library if each.on_target else self._store.objects.path(each.sha256), each.register)
            for each in self.member.plugins
        )


def _tokenizer(listing: Listing) -> str | None:
    return next((sample["files"].get(TOKENIZER) for sample in listing["samples"]), None)


def _is_renumbered(then: Listing, now: Listing) -> bool:
    """Whether most samples of some class now have one other number. Mending a few labels is not that."""

    def place(sample: dict[str, Any]) -> str:
        return f"{sorted(sample['files'].values())}{sample.get('row')}"

    numbers = {place(sample): sample["class"] for sample in now["samples"]}
    became: dict[int, Counter[int]] = defaultdict(Counter)
    for sample in then["samples"]:
        if sample["class"] is not None and (number := numbers.get(place(sample))) is not None:
            became[sample["class"]][number] += 1
    return any(
        new != old and count > max(1, counts.total() / 2)
        for old, counts in became.items()
        for new, count in counts.items()
    )

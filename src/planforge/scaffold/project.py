"""Writing a first project file for a model."""

from dataclasses import replace
from pathlib import Path

from planforge.accuracy.task import NEAR_ZERO
from planforge.datasets.formats import rows_in
from planforge.datasets.inputs import Input, picture_input
from planforge.datasets.listing import ONLY_FILE
from planforge.datasets.loader import Loader
from planforge.datasets.sources import counted
from planforge.graph.session import SessionError
from planforge.project.guesses import takes_tokens
from planforge.runtime.errors import InputError
from planforge.runtime.files import write_atomically
from planforge.runtime.progress import SILENT, Reporter
from planforge.scaffold.draft import ProjectDraft, described
from planforge.scaffold.given import GivenFiles, PathOrText
from planforge.scaffold.metadata import Known
from planforge.scaffold.model import ModelFile
from planforge.scaffold.preprocessing import Preprocessing, usual_preprocessing
from planforge.scaffold.scoring import Candidate
from planforge.scaffold.splits import Data, Splits, given_data, given_text, split
from planforge.scaffold.task import TaskGuess, guess_task
from planforge.scaffold.template import render
from planforge.scaffold.trial import Trial
from planforge.tasks.metric import points
from planforge.tasks.table import TASKS

_OTHER_CAUSES = (
    "Check that the labels are of these photos and have the model's classes in its order. "
    "If so, the model wants a preprocessing of its own"
)


def write_project(
    path: Path,
    onnx: PathOrText,
    images: PathOrText | None,
    labels: PathOrText | None = None,
    reporter: Reporter = SILENT,
) -> ProjectDraft:
    """Text may be a URL."""
    if path.exists():
        raise InputError(f"{path} already exists. Add the model to it, or name another file with --project.")
    given = GivenFiles(path.parent, onnx, images, labels)
    warnings = given.download(reporter)
    with given.downloads.naming_urls():
        draft = _drafted(given.onnx, given.images, given.labels, reporter)
    draft.warnings += warnings
    write_atomically(path, render(draft, given.written).encode())
    return draft


def _drafted(onnx: Path, images: Path | None, labels: Path | None, reporter: Reporter) -> ProjectDraft:
    model = ModelFile(onnx)
    text = takes_tokens(model.signature) and given_text(
        images, labels, model.exported.beside("tokenizer.json")
    )
    data = text or given_data(images, labels)
    if data:
        _try_first_sample(data, model.inputs)
    task = guess_task(model, data)
    declared = {spec.name for spec in model.pictures}
    pictures = [each for each in model.inputs if each.name in declared] if declared else []
    usual = {each.name: usual_preprocessing(model, task, each, task.likely_heads[0]) for each in pictures}
    draft = ProjectDraft(model, task, usual, warnings=[*model.exported.warnings, *task.warnings])
    if data:
        names = task.classes.value if task.classes and task.name == "classify" else ()
        data = data.numbered_as(names)
        has_classes = task.name == "classify" and any(each.class_index is not None for each in data.samples)
        labelled = bool(data.labels or has_classes)
        draft.splits = (
            split(data, images, labelled) if task.type or labels or data.settings.data_yaml else Splits(data)
        )
        draft.labelled = labelled and len(data.samples) > 1
        draft.warnings += [*draft.splits.warnings, *(data.labels.warnings if data.labels else ())]
        if labelled and data.is_pictures and not task.asks_for_decode:
            try:
                _try_settings(draft, (draft.splits.validation or data).numbered_as(names), reporter)
            except InputError as error:
                raise InputError(
                    f"{str(error).rstrip('.')}. To get a project file to edit, run `init` without labels"
                ) from None
        elif task.name == "classify" and (problem := data.samples[0].label_problem):
            draft.warnings.append(f"no setting was tried: {problem}")
    if draft.task.asks_for_head:
        draft.warnings.append(draft.task.head_question)
    return draft


def _try_first_sample(data: Data, inputs: tuple[Input, ...]) -> None:
    samples = data.samples
    if rows_in(samples[0].format.reader.shapes(samples[0].files[ONLY_FILE]), inputs, eager=False):
        samples = (replace(samples[0], row=0),)
    next(iter(Loader(samples, inputs)))


def _try_settings(draft: ProjectDraft, data: Data, reporter: Reporter) -> None:
    model, task = draft.model, draft.task
    picture = model.picture or picture_input(model.inputs, task.name or "")
    usual = {head: usual_preprocessing(model, task, picture, head) for head in task.likely_heads}
    trial = Trial(model, picture, task, data, reporter)
    candidates = [Candidate(head, each.image) for head, each in usual.items()]
    try:
        best = trial.best(candidates)
    except SessionError as error:
        draft.warnings.append(f"no setting was tried on the labels. {error}")
        return
    draft.scores = trial.scores
    if best:
        before = usual.get(best.head, usual[task.likely_heads[0]])
        draft.pictures[picture.name] = _confirmed_preprocessing(before, best, trial)
        draft.task = _confirmed_task(task, best, trial)
        return
    cause = trial.scorer.label_problem(candidates[0])
    if data.folders and len(data.folders) != task.class_count and not task.classes:
        cause = f"there are {len(data.folders)} class folders, but the model has {task.class_count} classes"
    draft.warnings.append(
        f"NO SETTING WORKS: the best {TASKS[task.name or ''].title} is {points(trial.highest)}, which is "
        f"{'near zero' if trial.highest < NEAR_ZERO else 'no better than chance'}, so the file has the usual "
        "settings. " + (f"It seems that {cause}" if cause else _OTHER_CAUSES)
    )


def _confirmed_preprocessing(usual: Preprocessing, best: Candidate, trial: Trial) -> Preprocessing:
    sources = dict(usual.sources)
    for aspect, lead in trial.leads.items():
        is_kept = described(best.image, aspect) == described(usual.image, aspect)
        if is_kept and not sources[aspect].assumed:
            continue
        if is_kept and lead == "none":
            why = f"{sources[aspect].source}, and no other is clearly better on the labels"
            sources[aspect] = Known(None, why, assumed=True)
        else:
            sources[aspect] = Known(
                None, f"the labels: {'clearly' if lead == 'clear' else 'narrowly'} the best"
            )
    return Preprocessing(best.image, sources)


def _confirmed_task(task: TaskGuess, best: Candidate, trial: Trial) -> TaskGuess:
    photos = max(
        score.photos for score in trial.scores if (score.head, score.image) == (best.head, best.image)
    )
    score = points(trial.scorer.score(best, photos))
    scored = f"{TASKS[task.name or ''].title} {score} on {counted(photos, 'photos')}"
    if task.type and task.type.assumed:
        task = replace(task, type=Known(task.type.value, f"the labels: {scored}"))
    if fit := next((fit for fit in task.fits if fit.head == best.head), None):
        task = replace(task, head=Known(fit.head, f"the labels: {scored}"), class_count=fit.classes)
    names = tuple(map(trial.scorer.evaluator(best).class_name, range(task.class_count or 0)))
    if not task.classes and any(name != f"class {index}" for index, name in enumerate(names)):
        task = replace(task, classes=Known(names, "the labels"))
    return task

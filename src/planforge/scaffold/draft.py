"""All that `init` has worked out, and how it knows each part. The terminal and the file both show it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from planforge.datasets.settings import ImageSettings
from planforge.datasets.sources import some_of
from planforge.scaffold.metadata import Known
from planforge.scaffold.model import ModelFile
from planforge.scaffold.preprocessing import ASPECTS, Preprocessing
from planforge.scaffold.splits import Splits
from planforge.scaffold.task import TaskGuess
from planforge.scaffold.trial import Score
from planforge.tasks.metric import points
from planforge.tasks.table import TASKS


@dataclass(frozen=True)
class Deduction:
    subject: str
    value: str
    how: str
    assumed: bool


@dataclass
class ProjectDraft:
    model: ModelFile
    task: TaskGuess
    pictures: dict[str, Preprocessing]
    """By input name."""
    splits: Splits | None = None
    labelled: bool = False
    """Whether engines will get a score on labels, by which a retrain can be compared with what is live."""
    scores: list[Score] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[Deduction]:
        return [
            Deduction(subject, each.value, each.how, each.assumed) for subject, each in self._known() if each
        ]

    def score_lines(self) -> list[str]:
        """A table of the trial. Heads that scored nothing under any setting take one line each."""
        title = TASKS[self.task.name or ""].title
        scoring = {score.head for score in self.scores if (score.value or 0) * 20 >= score.rival}
        rows, shown = [("tried", title, "photos", "best on those")], set()
        for score in self.scores:
            is_idle = score.head not in scoring
            if not (is_idle and score.head in shown):
                value = "unreadable" if score.value is None else points(score.value)
                tried = f"head {score.head}, " if score.head and score.aspect == "scale" else ""
                tried += _tried(score)
                rows.append(
                    (tried, value, str(score.photos), "chosen" if score.chosen else points(score.rival))
                )
            shown.add(score.head)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in rows]

    def _known(self) -> Iterator[tuple[str, Known[str] | None]]:
        task, model = self.task, self.model
        yield "task", task.type or Known("none", "the model, which shows none that has a metric here")
        yield "head", task.head
        if task.classes:
            names = task.classes.value
            yield (
                "classes",
                _as(f"{len(names)}: {', '.join(names[:3])}{', ...' * (len(names) > 3)}", task.classes),
            )
        if size := model.size:
            yield "size", _as(f"{size.value[1]} x {size.value[0]}", size)
        if model.extents:
            yield "profiles", Known(some_of(model.extents), "the file gives no ranges", assumed=True)
        for name, found in self.pictures.items():
            for aspect, source in found.sources.items():
                subject = f"{name}: {aspect}" if len(self.pictures) > 1 else aspect
                yield subject, _as(described(found.image, aspect), source)
        yield from model.values.items()
        if self.splits and self.splits.validation:
            first, second = (len(each.samples) for each in (self.splits.calibration, self.splits.validation))
            yield "datasets", Known(f"{first} to calibrate, {second} to validate", self.splits.source)


def described(image: ImageSettings, aspect: str) -> str:
    first, *others = ASPECTS[aspect]
    changed = [key for key in others if getattr(image, key) != getattr(ImageSettings(), key)]
    return ", ".join(
        [plain(getattr(image, first)), *(f"{key} {plain(getattr(image, key))}" for key in changed)]
    )


def plain(value: object) -> str:
    """A word, a number or some numbers, as a project file has them."""
    if isinstance(value, tuple):
        return plain(value[0]) if len(value) == 1 else f"[{', '.join(map(plain, value))}]"
    return str(value).removesuffix(".0")


def _tried(score: Score) -> str:
    colour = f"{score.image.color}, " if score.aspect == "scale" else ""
    return f"{colour}{score.aspect} {described(score.image, score.aspect)}"


def _as(value: str, known: Known[object]) -> Known[str]:
    return Known(value, known.source, known.assumed)

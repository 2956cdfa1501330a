"""What a comparison with the reference found. Every figure is finite, so that it can be stored as JSON."""

from dataclasses import dataclass, field

from planforge.tasks.metric import LostBoxes, TaskMetric


@dataclass(frozen=True)
class Figures:
    """How close an output, or some of its channels, came to the reference over all samples."""

    cosine: float | None = None
    snr_db: float | None = None
    """At most 200, which stands for no difference at all."""
    max_error: float | None = None


@dataclass(frozen=True)
class Metrics(Figures):
    """The figures of one output. Those that do not apply to it are None."""

    top1_agreement: float | None = None
    """For integers and booleans, the share of elements that are equal."""
    new_non_finite: int = 0
    matched_rows: float | None = None
    """Of an output whose rows may reorder, the share that has a partner on the other side."""
    score: float | None = None
    """The mean of what the user's function returned."""
    groups: dict[str, Figures] = field(default_factory=dict)
    """By channel group: those that the user named, and the rest grouped by magnitude."""
    worst_channel: int | None = None
    worst_channel_snr_db: float | None = None


@dataclass(frozen=True)
class Verdict:
    passed: bool
    failures: tuple[str, ...]
    outputs: dict[str, Metrics]
    samples: int
    margin: float
    """Decibels by which the worst gate is met. 0 or more passes, and each 6 dB halves the error."""
    noise: float = 0.0
    """Noise power as a multiple of what the worst cosine or SNR gate allows. Layers' shares add up."""
    cosine: float | None = None
    """The worst of any output or group, as are the next two."""
    snr_db: float | None = None
    top1_agreement: float | None = None
    task: TaskMetric | None = None
    notes: tuple[str, ...] = ()
    label_problem: str | None = None
    """Why the labels do not fit the model."""
    lost_boxes: LostBoxes | None = None

    def headline(self) -> dict[str, float | None]:
        """The figures for a row of a table."""
        task = self.task
        top1 = task if task and (task.name, task.against) == ("top-1", "labels") else None
        return {
            "cosine": self.cosine,
            "snr_db": self.snr_db,
            "top1_agreement": self.top1_agreement,
            "top1": top1.candidate if top1 else None,
            "top1_drop": top1.reference - top1.candidate if top1 else None,
        }

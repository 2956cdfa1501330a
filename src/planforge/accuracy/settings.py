"""The `accuracy` section of a variant: its budget, and what to do when it is missed."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from planforge.functions.function import NamedFunction
from planforge.settings import AnyCase, Settings, also_written_as, short_for

Share = Annotated[float, Field(ge=0, le=1)]
Index = Annotated[int, Field(ge=0)]

TASK_GATES = ("max_task_drop", "min_task", "max_lost_boxes")
_DEFAULT_TASK_DROP = 0.01
MOST_TASK_DROP = 0.25
"""A larger limit was surely meant as points."""


class DefaultGates(NamedTuple):
    """The limits that a precision sets where the project file sets none."""

    min_snr_db: float
    min_top1_agreement: float
    max_top1_drop: float


class Gates(Settings):
    """Limits on how far an output may differ from the reference. Unset ones come from the section above."""

    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = None
    """Least cosine similarity with the reference."""
    min_snr_db: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """Least signal-to-noise ratio, in decibels."""
    max_error: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """Largest absolute difference in any element."""
    min_top1_agreement: Share | None = None
    """Least share of rows that pick the reference's class. For integer outputs, of equal elements."""

    def over(self, inherited: "Gates") -> Self:
        """Takes unset gates from `inherited`. Setting cosine or SNR stops both from being inherited."""
        names = set(Gates.model_fields)
        if self.min_cosine is not None or self.min_snr_db is not None:
            names -= {"min_cosine", "min_snr_db"}
        return self.model_copy(
            update={name: getattr(inherited, name) for name in names if getattr(self, name) is None}
        )


def _span(value: Any) -> Any:
    if isinstance(value, int | str):
        match = re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", str(value).strip())
        if not match:
            raise ValueError(f"{value!r} is not a range of channels; write one as 4, or several as 5-84")
        return int(match[1]), int(match[2] or match[1])
    return value


class ChannelGroup(Gates):
    """Channels of an output that are judged together, such as a detector's boxes."""

    channels: Annotated[tuple[Index, Index], also_written_as(int | str | tuple[int, int], _span)]
    """The first and the last channel, counted from 0: `4` or `5-84`."""

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if self.channels[0] > self.channels[1]:
            raise ValueError("the first channel comes after the last; write the range like 5-84")
        return self


_Group = Annotated[ChannelGroup, short_for("channels", ChannelGroup, int | str)]


class OutputSettings(Gates):
    """How one output is judged."""

    groups: dict[str, _Group] = Field(default_factory=dict)
    """Named ranges of channels, each held to the gates by itself: `{boxes: 0-3, scores: 4-83}`."""
    channel_axis: int | None = None
    """The axis that holds the channels. By default it follows from the shape."""
    unordered: bool | None = None
    """Whether rows may come in any order. By default, those that come from top-k or NMS may."""
    function: NamedFunction | None = None
    """`file.py:name`, called with each sample's reference and candidate. It returns a bool or a score."""
    min_score: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    """Least mean of what `function` returns, with True as 1."""
    function_only: bool = False
    """Let `function` replace this output's gates rather than add to them."""

    @model_validator(mode="after")
    def _has_function(self) -> Self:
        if not self.function and (self.function_only or self.min_score != 1):
            key = "function_only" if self.function_only else "min_score"
            raise ValueError(f"`{key}` needs a `function`, such as checks.py:boxes_overlap")
        return self


class AccuracySettings(Gates):
    """A variant's accuracy budget. Gates that are left out take the precision's defaults."""

    max_task_drop: Annotated[float, Field(ge=0, le=MOST_TASK_DROP)] | None = None
    """How far the task's metric may fall below the FP32 model's: 0.01, the default, is one point."""
    min_task: Share | None = None
    """The least that the task's metric may be on labelled data, from 0 to 1."""
    max_lost_boxes: Share | None = None
    """The share of the FP32 model's boxes above `task.confidence` that may be lost."""
    max_top1_drop: Share | None = None
    """With labelled data, how far top-1 accuracy may fall below the reference's: 0.01 is one point."""
    allow_for_chance: tuple[Literal["min_top1_agreement", "max_top1_drop"], ...] = ()
    """Gates that forgive near-ties and sampling error. Gates left at their default always do."""
    outputs: dict[str, OutputSettings] = Field(default_factory=dict)
    """Settings for single outputs, by name."""
    fallback: Annotated[Literal["auto", "tuning", "none"], AnyCase] = "auto"
    """`auto` tunes INT8, then lifts layers until the budget is met. `tuning` tunes, and lifts none."""
    headroom_db: Annotated[float, Field(ge=0, le=100)] | None = None
    """How far inside the budget the search aims. Default: 1, more on few samples or with a task."""

    @field_validator(*TASK_GATES, mode="wrap")
    @classmethod
    def _not_in_points(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            if error.errors()[0]["type"] != "less_than_equal":
                raise
            most = error.errors()[0]["ctx"]["le"]
        unit = "percent" if info.field_name == "max_lost_boxes" else "point"
        meant = f"write {float(value) / 100:g}" if float(value) <= 100 * most else "lower it"
        raise ValueError(f"{value} is above {most:g}. 0.01 is one {unit}, so {meant}")

    def with_defaults(self, defaults: DefaultGates) -> Self:
        snr_db, agreement, drop = defaults
        counted = {"min_top1_agreement": agreement, "max_top1_drop": drop}
        unset = {name: limit for name, limit in counted.items() if getattr(self, name) is None}
        lenient = tuple(sorted({*self.allow_for_chance, *unset}))
        return self.over(Gates(min_snr_db=snr_db)).model_copy(update={**unset, "allow_for_chance": lenient})

    def with_task_defaults(self) -> Self:
        """A task's metric takes the place of the precision's default gates."""
        limit = _DEFAULT_TASK_DROP if self.max_task_drop is None else self.max_task_drop
        return self.model_copy(update={"max_task_drop": limit})

    def agrees_by_chance(self, output: OutputSettings) -> bool:
        """Whether an output's top-1 agreement allows for chance. A limit set on the output never does."""
        return output.min_top1_agreement is None and "min_top1_agreement" in self.allow_for_chance

    @property
    def gates_on_labels(self) -> bool:
        """Whether the user, rather than a default, set `max_top1_drop`."""
        return self.max_top1_drop is not None and "max_top1_drop" not in self.allow_for_chance

    @property
    def gates_on_values(self) -> bool:
        """Whether any gate compares outputs element by element."""
        return bool(self.outputs) or any(getattr(self, gate) is not None for gate in Gates.model_fields)

    def files(self) -> list[Path]:
        """The files of the user's functions. A change to one makes the verdict stale."""
        return [output.function.file for _, output in sorted(self.outputs.items()) if output.function]

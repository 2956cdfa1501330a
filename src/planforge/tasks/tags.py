"""Whether a tagger's classes, its outputs and its labels fit together. The planner asks too."""

from collections.abc import Iterable, Mapping, Sequence

from planforge.datasets.inputs import Input
from planforge.datasets.labels.files import LabelFiles
from planforge.datasets.sentences import ENTITY_TAG
from planforge.datasets.sources import some_of
from planforge.graph.signature import Signature
from planforge.runtime.errors import InputError
from planforge.tasks.settings import TaskSettings


def split_tag(tag: str) -> tuple[str, str | None]:
    """Its letter and its entity's type. O, and a model's own classes such as [PAD], have no type."""
    match = ENTITY_TAG.fullmatch(tag)
    return (match[1], match[2]) if match else ("O", None)


def types_in(tags: Iterable[str]) -> list[str]:
    return sorted({kind for _, kind in map(split_tag, tags) if kind})


def entity_types(task: TaskSettings) -> list[str]:
    if types := types_in(task.class_names):
        return types
    found = f", but {some_of(task.class_names)} name no entity" if task.class_names else ""
    raise InputError(
        f"the task tokens needs the model's tags in their order{found}; write them as in "
        "`task: {type: tokens, classes: [O, B-PER, I-PER]}`. A Hugging Face model has them under "
        "`id2label` in its config.json"
    )


def require_known_types(task: TaskSettings, labels: LabelFiles) -> None:
    """The letters may differ, since labels and model need not share a scheme."""
    known = entity_types(task)
    if strays := set(types_in(labels.tags)) - set(known):
        raise InputError(
            f"{labels.path} tags entities as {some_of(strays, 8)}, but the task's `classes` have only "
            f"{some_of(known, 20)}; rename those tags, or change them to O"
        )


def require_tags(task: TaskSettings, signature: Signature, _: Sequence[Input]) -> None:
    entity_types(task)
    if all(output.shape for output in signature.outputs):
        declared = {output.name: (output.shape, output.dtype) for output in signature.outputs}
        choose_tags(declared, len(task.class_names))


def choose_tags(outputs: Mapping[str, tuple[Sequence[object], str]], classes: int) -> str:
    """The first output with a score for each token and tag, or else with a tag for each token."""
    scores = {
        name: shape[2] for name, (shape, dtype) in outputs.items() if len(shape) == 3 and "float" in dtype
    }
    fitting = [name for name, width in scores.items() if width == classes or not isinstance(width, int)]
    fitting += [name for name, (shape, dtype) in outputs.items() if len(shape) == 2 and "int" in dtype]
    if fitting:
        return fitting[0]
    for name, width in scores.items():
        raise InputError(
            f"the task has {classes} `classes`, but output {name!r} scores {width}; correct them"
        )
    shapes = ", ".join(f"{name!r} {list(shape)}" for name, (shape, _) in outputs.items())
    raise InputError(
        "the task tokens needs an output of [batch, sequence, tags] scores or [batch, sequence] tag indices, "
        f"but the model has {shapes}; correct `task`"
    )

"""Pairing the classes of a dataset's labels with a model's, by their names."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from planforge.datasets.sources import some_of

_MERE_NUMBER = re.compile(r"(class|label|n)? ?\d+")  # 3, class3, LABEL_3, and ImageNet's n01440764
_REMEDY = "If they are the same classes, list the labels' names under `task.classes`, in the model's order"


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def are_names(names: Iterable[str]) -> bool:
    """False for none, and for those that only number the classes."""
    return not all(_MERE_NUMBER.fullmatch(plain_name(name)) for name in names)


def indices_by_name(labels: Mapping[int, str], model: Sequence[str]) -> dict[int, int]:
    """The model's index for each class id whose name the model has, once."""
    theirs = list(map(plain_name, model))
    ours = {key: plain_name(name) for key, name in labels.items()}
    return {key: theirs.index(name) for key, name in ours.items() if theirs.count(name) == 1}


def why_not_by_order(
    labels: Mapping[int, str], model: Sequence[str], used: Collection[int], by_order: Mapping[int, int]
) -> str | None:
    """What the names say against pairing by order. It follows the labels' own name in a sentence."""
    if not (are_names(labels.values()) and are_names(model)):
        return None
    if not (named := indices_by_name(labels, model)):
        return (
            f"shares no class name with the model: it has {some_of(labels.values())}, and the model has "
            f"{some_of(model)}. {_REMEDY}"
        )
    if any(by_order.get(key) != index for key, index in named.items()):
        strays = some_of(labels[key] for key in used if key not in named)
        return f"has classes that the model lacks ({strays}), and the others in another order. {_REMEDY}"
    return None

"""Named entities: a sentence's labels are its words' tags, and the metric is F1 over whole entities."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from planforge.datasets.formats import SENTENCES
from planforge.datasets.listing import ONLY_FILE, TOKENIZER, Sample
from planforge.datasets.sentences import OUTSIDE, read_sentences
from planforge.datasets.tokenizing import Encoder
from planforge.runtime.decoding.scores import are_probabilities, probabilities
from planforge.runtime.errors import InputError
from planforge.tasks.counts import CountingEvaluator, Counts
from planforge.tasks.evaluator import Comparison, TaskSetup
from planforge.tasks.metric import TaskMetric
from planforge.tasks.predictions import Prediction
from planforge.tasks.tags import choose_tags, entity_types, require_known_types, split_tag

Entity = tuple[str, int, int]
"""Its type, its first word, and the word after its last."""


def continues(before: str, tag: str) -> bool:
    """Whether two neighbouring tags are of one entity. This is conlleval's rule, which suits every scheme."""
    (first, earlier), (second, kind) = split_tag(before), split_tag(tag)
    return kind is not None and kind == earlier and first in "BI" and second in "IEL"


def entities(tags: Sequence[str]) -> set[Entity]:
    edges = [at for at, pair in enumerate(pairwise([OUTSIDE, *tags, OUTSIDE])) if not continues(*pair)]
    return {(kind, start, stop) for start, stop in pairwise(edges) if (kind := split_tag(tags[start])[1])}


class Tagging(CountingEvaluator):
    def __init__(self, setup: TaskSetup) -> None:
        super().__init__(setup)
        self._types = entity_types(setup.settings)
        self._tags = (*setup.settings.class_names, OUTSIDE)
        """The last is for a word that has no token, and for an index that is no class."""
        self._joined = np.array([[continues(a, b) for b in self._tags] for a in self._tags], float)
        kinds = [split_tag(tag)[1] for tag in self._tags]
        self._of_type = np.array([[kind == each for kind in kinds] for each in self._types], float)
        files = setup.samples[0].files if setup.samples and setup.samples[0].format is SENTENCES else None
        self._sentences = read_sentences(files[ONLY_FILE]) if files else []
        self._encoder = Encoder(files[TOKENIZER]) if files else None
        self._places: dict[tuple[int, int], list[int | None]] = {}
        self._gives_indices = False
        if setup.labels:
            require_known_types(setup.settings, setup.labels)

    def read(self, comparison: Comparison) -> list[Counts]:
        outputs = {name: (array.shape, array.dtype.name) for name, array in comparison.reference.items()}
        self.outputs = (name := choose_tags(outputs, len(self._tags) - 1),)
        sides = comparison.reference[name], comparison.candidate[name]
        fed = [array.shape for array in comparison.inputs.values() if array.ndim == 2]
        if sides[0].shape[:2] not in fed:
            raise InputError(
                f"the task tokens needs a tag for each token, but output {name!r} is {list(sides[0].shape)} "
                f"for inputs of {', '.join(str(list(shape)) for shape in dict.fromkeys(fed))}; correct `task`"
            )
        if sides[0].shape != sides[1].shape:
            return []
        self._gives_indices = sides[0].ndim == 2
        odds = self._odds(np.stack(sides))
        return [
            self._counts(odds[:, row], self._words(comparison, row, sample, odds.shape[2]), sample)
            for row, sample in enumerate(comparison.samples)
            if sample
        ]

    def label_of(self, sample: Sample) -> tuple[str, ...] | None:
        return (self._sentences[sample.row or 0].tags or None) if self._sentences else None

    def by_class(self, right: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
        return np.asarray(2 * right / (predicted + true))

    def class_name(self, index: int) -> str:
        return self._types[index]

    def estimated(self, records: Sequence[Counts], explain: bool) -> TaskMetric | None:
        finds_any = any(each.expected[0, 1].any() for each in records)
        return super().estimated(records, explain) if finds_any else None

    def predictions(self, record: Counts) -> list[Prediction]:
        counts = zip(self._types, record.expected[1, 1].tolist(), strict=True)
        return [Prediction(kind) for kind, count in counts for _ in range(round(count))]

    def notes(self, records: Sequence[Counts]) -> Iterator[str]:
        if not self._sentences:
            yield "arrays do not show where words start, so F1 takes every token for a word"
        if self._gives_indices and not self.setup.labels:
            yield (
                f"{self.outputs[0]} holds tag indices and no scores, so the estimate counts every changed "
                "entity as wrong, and is too high. Validate on a CoNLL file"
            )

    def _odds(self, sides: np.ndarray) -> np.ndarray:
        """[2, batch, tokens, tags]."""
        classes = len(self._tags) - 1
        if sides.ndim == 4:
            return np.pad(probabilities(sides, are_probabilities(sides[0])), [(0, 0)] * 3 + [(0, 1)])
        if (last := sides[0].max()) >= classes:
            raise InputError(
                f"the task has {classes} `classes`, but output {self.outputs[0]!r} holds {last}; correct them"
            )
        return np.asarray(np.eye(classes + 1)[np.where((sides >= 0) & (sides < classes), sides, classes)])

    def _words(self, comparison: Comparison, row: int, sample: Sample, length: int) -> list[int | None]:
        """The token that stands for each word."""
        if not self._encoder:
            masks = (comparison.inputs[each.name] for each in self.setup.inputs if each.role == "mask")
            mask = next((each[row] for each in masks if each.shape[1:] == (length,)), np.ones(length))
            return list(np.flatnonzero(mask).tolist())
        if (key := (sample.row or 0, length)) not in self._places:
            self._places[key] = self._encoder.first_tokens(self._sentences[key[0]], length)
        return self._places[key]

    def _counts(self, odds: np.ndarray, words: list[int | None], sample: Sample) -> Counts:
        outside = np.eye(len(self._tags))[-1]
        sides = np.array([[outside if at is None else side[at] for at in words] for side in odds])
        sides = sides.reshape(2, len(words), len(self._tags))
        found = [entities([self._tags[at] for at in side.argmax(axis=-1)]) for side in sides]

        on_labels = None
        if tags := self.label_of(sample):
            true = entities(tags[: len(words)])
            on_labels = np.array(
                [
                    [self._tally(dict.fromkeys(each, 1)) for each in (side & true, side, true)]
                    for side in found
                ]
            )

        chain = np.vstack([outside, sides[0], outside])
        starts = chain[1:] * (chain[:-1] @ (1 - self._joined))
        chances = {entity: self._chance(entity, chain, starts) for entity in found[0] | found[1]}
        expected = [
            [
                self._tally({entity: chances[entity] for entity in side}),
                self._tally(dict.fromkeys(side, 1)),
                self._of_type @ starts.sum(axis=0),
            ]
            for side in found
        ]
        moved = self._of_type @ np.square(sides[0] - sides[1]).sum(axis=0)
        return Counts(on_labels, np.array(expected), moved)

    def _chance(self, entity: Entity, chain: np.ndarray, starts: np.ndarray) -> float:
        """That exactly this entity is there, if each word's tag is drawn from the reference's probabilities.

        `chain` has those between two words outside. `starts` has the part of each that opens an entity.
        """
        kind, start, stop = entity
        odds = starts[start] * self._of_type[self._types.index(kind)]
        for word in chain[start + 2 : stop + 1]:
            odds = (odds @ self._joined) * word
        return float(odds @ (1 - self._joined) @ chain[stop + 1])

    def _tally(self, weights: Mapping[Entity, float]) -> np.ndarray:
        kinds = np.array([self._types.index(kind) for kind, _, _ in weights], int)
        return np.bincount(kinds, list(weights.values()), len(self._types))

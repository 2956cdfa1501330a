"""Finding the head and the preprocessing that score best on labelled photos.

One aspect is varied at a time. Its candidates race over more and more photos, and drop out as soon as they
cannot win. Few photos are noisy, so the usual setting stays unless another is clearly better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from planforge.accuracy.task import NEAR_ZERO
from planforge.datasets.inputs import Input
from planforge.datasets.settings import ImageSettings
from planforge.datasets.sources import counted
from planforge.runtime.progress import Reporter
from planforge.scaffold.model import ModelFile
from planforge.scaffold.preprocessing import alternatives
from planforge.scaffold.scoring import Candidate, TrialScorer
from planforge.scaffold.splits import Data
from planforge.scaffold.task import TaskGuess
from planforge.tasks.settings import TaskSettings

Lead = Literal["clear", "narrow", "none"]

_ROUNDS = ((3, 0.5), (8, 0.85), (16, 0.9), (32, 0.9), (64, 0.9))
"""The photos of each round, and the part of the leader's score that a challenger needs to stay in."""
_ENOUGH = 2
"""The first round that may decide a close race."""
_CLASSIFIER_PHOTOS = 4  # times as many: a photo is only right or wrong
_LEAST_GAIN = 0.02
_STANDARD_ERRORS = 2.5
_MANY_PHOTOS = 32
"""On so many, the least gain alone decides a colour order or a scale, since only one of them can be right."""


@dataclass(frozen=True)
class Score:
    aspect: str
    """What was varied."""
    head: str | None
    image: ImageSettings
    photos: int
    value: float | None
    """None if the head cannot read the outputs or the labels."""
    rival: float
    """What the winner of this aspect scores on the same photos."""
    chosen: bool


class Trial:
    def __init__(
        self, model: ModelFile, picture: Input, guess: TaskGuess, data: Data, reporter: Reporter
    ) -> None:
        task = TaskSettings(type=guess.name, classes=guess.classes.value if guess.classes else None)
        self._picture, self._task, self._guess = picture, task.type, guess
        self._times = _CLASSIFIER_PHOTOS if task.type == "classify" else 1
        chance = 1 / guess.class_count if guess.class_count and not guess.fits else 0
        self.floor = chance + NEAR_ZERO
        """Scores below this show nothing."""
        self.scorer = TrialScorer(model, task, data, _ROUNDS[-1][0] * self._times, reporter)
        self.scores: list[Score] = []
        self.leads: dict[str, Lead] = {}
        """By aspect, how the winner compares with the other candidates."""
        self.highest = 0.0
        """The best score of the races that nothing won."""

    def best(self, usual: Sequence[Candidate]) -> Candidate | None:
        """`usual` has each likely head with its own preprocessing. None if no score is above the floor."""
        heads: list[str | None] = [fit.head for fit in self._guess.fits] or [usual[0].head]
        for image in self._varied("color", usual[0].image):  # the other order only if all fails in the first
            candidates = [Candidate(head, each) for head in heads for each in self._varied("scale", image)]
            if found := self._race("scale", candidates, keeps_first=len(usual) == 1):
                break
        else:
            return None
        own = next((each for each in usual if each.head == found.head), usual[0]).image
        start = replace(found, image=found.image.model_copy(update={"resize": own.resize}))
        if (best := self._vary("color", start)) != start:
            best = self._vary("scale", best)
        return self._vary("resize", best)

    def _varied(self, aspect: str, image: ImageSettings) -> list[ImageSettings]:
        return alternatives(aspect, image, self._picture, self._task)

    def _vary(self, aspect: str, best: Candidate) -> Candidate:
        candidates = [replace(best, image=image) for image in self._varied(aspect, best.image)]
        return (self._race(aspect, candidates, keeps_first=True) if candidates[1:] else None) or best

    def _race(self, aspect: str, candidates: Sequence[Candidate], keeps_first: bool) -> Candidate | None:
        scorer, alive = self.scorer, list(candidates)
        usual = candidates[0] if keeps_first else None
        reached: dict[Candidate, int] = {}
        is_strict = aspect == "resize"  # models are trained on several, and which wins is mostly chance
        for at, (count, part) in enumerate(_ROUNDS):
            photos = min(count * self._times, len(scorer.photos))
            scorer.run(alive, photos, f"trying each {aspect} on {counted(photos, 'photos')}")
            reached |= dict.fromkeys(alive, photos)
            if not (readable := [each for each in alive if each not in scorer.errors]):
                raise scorer.errors[alive[0]]
            scores = {each: scorer.score(each, photos) for each in readable}
            leader, is_last = max(scores, key=scores.__getitem__), photos == len(scorer.photos)
            if scores[leader] < self.floor:
                if at or is_last:
                    self.highest = max(self.highest, scores[leader])
                    self._record(aspect, reached, leader, chosen=False)
                    return None
                continue
            alive = [each for each in readable if scores[each] >= part * scores[leader] or each == usual]
            if at >= _ENOUGH or is_last:
                alive = self._contenders(alive, scores, photos, _LEAST_GAIN if is_strict else 0)
            if is_last or (at >= _ENOUGH and len(alive) == 1):
                break
        winner = max(alive, key=scores.__getitem__)
        if usual and usual in alive:
            is_beaten = photos >= _MANY_PHOTOS and scores[winner] >= scores[usual] + _LEAST_GAIN
            winner = winner if is_beaten and not is_strict else usual
        self._record(aspect, reached, winner, chosen=True)
        return winner

    def _contenders(
        self, alive: list[Candidate], scores: dict[Candidate, float], photos: int, gain: float
    ) -> list[Candidate]:
        """Those that the leader does not clearly beat, and that are `gain` ahead of the first of them."""
        leader = max(alive, key=scores.__getitem__)
        first, *others = (each for each in alive if not self._beats(leader, each, photos))
        return [first, *(each for each in others if scores[each] > scores[first] + gain)]

    def _beats(self, one: Candidate, other: Candidate, photos: int) -> bool:
        """Over all photos by a margin, and photo by photo by more than chance."""
        higher, lower = (self.scorer.score(each, photos) for each in (one, other))
        if higher < lower + _LEAST_GAIN:
            return False
        gains = self.scorer.each_score(one, photos) - self.scorer.each_score(other, photos)
        error = gains.std(ddof=1) / math.sqrt(photos) if photos > 1 else math.inf
        return bool(higher > 2 * lower or gains.mean() > _STANDARD_ERRORS * error)

    def _record(self, aspect: str, reached: dict[Candidate, int], winner: Candidate, chosen: bool) -> None:
        scorer = self.scorer
        for each, photos in reached.items():
            value = None if each in scorer.errors else scorer.score(each, photos)
            rival = scorer.score(winner, photos)
            self.scores.append(
                Score(aspect, each.head, each.image, photos, value, rival, chosen and each == winner)
            )
        rivals = {
            each: photos for each, photos in reached.items() if each != winner and each not in scorer.errors
        }
        if all(self._beats(winner, each, photos) for each, photos in rivals.items()):
            self.leads[aspect] = "clear"
        else:
            ahead = all(
                scorer.score(winner, count) > scorer.score(each, count) for each, count in rivals.items()
            )
            self.leads[aspect] = "narrow" if ahead else "none"

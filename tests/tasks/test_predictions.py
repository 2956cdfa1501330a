import pytest

from planforge.tasks.predictions import Prediction, unmatched

DOG = Prediction("dog", True, (0, 0, 100, 100))


@pytest.mark.parametrize(
    ("ours", "theirs", "lacking"),
    [
        ([DOG], [DOG._replace(corners=(10, 10, 100, 100))], []),
        ([DOG], [DOG._replace(corners=(60, 0, 160, 100))], [DOG]),
        ([DOG], [DOG._replace(corners=(200, 200, 200, 200))], [DOG]),
        ([DOG], [DOG._replace(label="cat")], [DOG]),
        ([DOG], [DOG._replace(is_confident=False)], []),
        ([DOG._replace(is_confident=False)], [], []),
        ([DOG, DOG], [DOG], [DOG]),
        ([Prediction("PER")] * 2, [Prediction("PER"), Prediction("LOC")], [Prediction("PER")]),
    ],
)
def test_what_counts_as_changed(ours, theirs, lacking):
    assert unmatched(ours, theirs) == lacking

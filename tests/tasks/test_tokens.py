"""Entity F1, on CoNLL tags and without them."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from planforge.datasets.labels.files import LabelFiles
from planforge.datasets.listing import Sample
from planforge.datasets.loader import Loader
from planforge.datasets.sentences import read_sentences
from planforge.steps.accuracy import AccuracyStep
from planforge.tasks.evaluator import Comparison, TaskSetup
from planforge.tasks.settings import TaskSettings
from planforge.tasks.tokens import Tagging, entities
from tests.datasets.helpers import listed, ranged
from tests.support import texts
from tests.support.projects import Folder
from tests.support.texts import CONLL, TAGS, ids_of, logits_by_token

TASK = TaskSettings(type="tokens", classes=TAGS)


def scored(folder, content, candidate, most=32, finish=lambda logits: logits):
    """`candidate` has the logits of each token."""
    (path := folder / "valid.txt").write_text(content)
    samples = listed(path, tokenizer=texts.write_tokenizer(folder / "tokenizer.json"))
    inputs = [ranged("input_ids", "int64", (1, 2), (1, most), (1, most))]
    evaluator = Tagging(TaskSetup(TASK, inputs, samples, LabelFiles("CoNLL", path)))
    records = []
    for feed, rows in Loader(samples, inputs).with_samples():
        sides = ({"tags": finish(table[feed["input_ids"]])} for table in (logits_by_token(), candidate))
        records += evaluator.read(Comparison(feed, *sides, rows))
    return evaluator, records


def retagged(token, tag):
    table = logits_by_token()
    table[ids_of(token)] = 8 * np.eye(len(TAGS))[TAGS.index(tag)]
    return table


@pytest.mark.parametrize(
    "tags",
    [
        "I-PER I-PER B-PER I-LOC O I-LOC I-LOC I-LOC",
        "B-PER I-PER B-PER B-LOC O B-LOC I-LOC I-LOC",
        "B-PER E-PER S-PER S-LOC O B-LOC I-LOC E-LOC",
        "B-PER L-PER U-PER U-LOC O B-LOC I-LOC L-LOC",
    ],
    ids=["IOB1", "IOB2", "BIOES", "BILOU"],
)
def test_every_scheme_gives_the_same_entities(tags):
    assert entities(tags.split()) == {("PER", 0, 2), ("PER", 2, 3), ("LOC", 3, 4), ("LOC", 5, 8)}


@pytest.mark.parametrize(
    "finish",
    [lambda x: x, lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), lambda x: x.argmax(-1)],
    ids=["logits", "probabilities", "indices"],
)
def test_an_entity_is_right_only_as_a_whole(tmp_path, finish):
    evaluator, records = scored(tmp_path, CONLL, retagged("York", "O"), finish=finish)
    metric = evaluator.measured(records, explain=True)
    assert (metric.reference, metric.candidate, metric.samples) == (1, 0.75, 2)
    assert [(each.name, each.candidate, each.support) for each in metric.by_class] == [
        ("LOC", 0, 1),
        ("PER", 1, 3),
    ]
    assert evaluator.estimated(records, explain=False).drop == pytest.approx(0.25, abs=0.01)


def test_later_tokens_of_a_word_play_no_part(tmp_path):
    evaluator, records = scored(tmp_path, CONLL, retagged("##lace", "O"))
    assert (evaluator.measured(records, False).drop, evaluator.distortion(records)) == (0, 0)


def test_words_beyond_the_cut_are_not_scored(tmp_path):
    evaluator, records = scored(tmp_path, CONLL, logits_by_token(), most=5)
    metric = evaluator.measured(records, explain=True)
    assert (metric.reference, [each.support for each in metric.by_class]) == (1, [2])


def test_distortion_grows_before_any_tag_changes(tmp_path):
    found = [scored(tmp_path, "Ada met Bob.", logits_by_token() * scale) for scale in (1, 0.5, 0.25)]
    first, second, third = (evaluator.distortion(records) for evaluator, records in found)
    assert 0 == first < second < third
    assert {evaluator.estimated(records, False).drop for evaluator, records in found} == {0}
    assert found[0][0].measured(found[0][1], False) is None


def test_expected_counts_are_the_mean_over_all_labels_that_the_reference_could_draw():
    odds = np.random.default_rng(3).dirichlet([0.4] * len(TAGS), (2, 4))
    feed = {"input_ids": np.zeros((1, 4), int)}
    comparison = Comparison(feed, {"y": odds[:1]}, {"y": odds[1:]}, (Sample("a.npz", {"": "a.npz"}),))
    (counts,) = Tagging(TaskSetup(TASK)).read(comparison)
    found = [entities([TAGS[at] for at in side.argmax(-1)]) for side in odds]
    wanted = np.zeros((2, 3))
    for drawn in itertools.product(range(len(TAGS)), repeat=4):
        true = entities([TAGS[at] for at in drawn])
        wanted += odds[0, range(4), drawn].prod() * np.array(
            [[len(s & true), len(s), len(true)] for s in found]
        )
    assert counts.expected.sum(axis=-1) == pytest.approx(wanted, abs=1e-5)


@pytest.fixture
def project(tmp_path):
    ner = {
        "onnx": "net.onnx",
        "task": {"type": "tokens", "classes": TAGS},
        "profiles": [{"batch": [1, 1, 4], "sequence": [2, 8, 32]}],
        "calibration": {"dataset": "text"},
        "benchmark": {"seconds": 0.05},
        "variants": ["fp16"],
    }
    content = {
        "targets": {"here": {"runtime": "rtx"}},
        "datasets": {"text": {"path": "valid.conll", "tokenizer": "."}},
        "models": {"ner": ner},
    }
    folder = Folder(tmp_path, content)
    folder.write_model(texts.tagger())
    texts.write_tokenizer(tmp_path / "tokenizer.json")
    (tmp_path / "valid.conll").write_text(CONLL * 4)
    return folder


def accuracy_of(project):
    (result,) = project.build().values()
    assert result.failure is None
    return result.status.current[AccuracyStep].facts


def test_a_build_scores_the_sentences_that_it_held_out(project):
    facts = accuracy_of(project)
    assert (facts["verdict"], facts["data"], facts["samples"]) == ("pass", "held_out", 2)
    assert [facts["task"][key] for key in ("metric", "against", "value")] == ["f1", "labels", 1]

    script = (
        "import sys; from planforge.cli.main import app; app(['status'], standalone_mode=False); "
        "print(sorted({'numpy', 'tokenizers'} & set(sys.modules)))"
    )
    idle = subprocess.run([sys.executable, "-c", script], cwd=project.path, capture_output=True, text=True)
    assert idle.stdout.splitlines()[-1] == "[]"

    for name, part in (("tokenizer.json", "tokenizer"), ("valid.conll", "text")):
        before = (project.path / name).read_text()
        (project.path / name).write_text(before + "\n")
        assert project.statuses()["ner/fp16/here"].reasons == [f"dataset text: its {part} changed"]
        (project.path / name).write_text(before)
        assert project.states() == {"ner/fp16/here": "fresh"}


def test_each_sentences_entities_are_on_record(project):
    (result,) = project.build().values()
    stored = project.planner().store.records.get(result.status.current[AccuracyStep].details["predictions"])
    sentences = read_sentences(str(project.path / "valid.conll"))
    wanted = [sorted(kind for kind, _, _ in entities(sentences[each["row"]].tags)) for each in stored]
    assert any(wanted)
    assert [sorted(label for label, _, _ in each["found"]) for each in stored] == wanted


def test_a_model_with_no_task_may_use_tagged_sentences(project):
    del project.content["models"]["ner"]["task"]
    project.save()
    facts = accuracy_of(project)
    assert (facts["verdict"], facts["samples"], facts.get("task")) == ("pass", 2, None)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (None, "needs the model's tags in their order; write them"),
        ([f"LABEL_{index}" for index in range(5)], "name no entity"),
        ([*TAGS[:3], "B-GPE", "I-GPE"], "tags entities as LOC, but the task's `classes` have only GPE, PER"),
        (TAGS[:4], "has 4 `classes`, but output 'logits' scores 5"),
    ],
)
def test_classes_that_do_not_fit_are_refused_before_anything_is_built(project, classes, message):
    project.content["models"]["ner"]["task"]["classes"] = classes
    project.save()
    output = project.run("build")
    assert output.status != 0
    assert message in " ".join((output.stdout + output.stderr).split())
    assert project.statuses()["ner/fp16/here"].engine is None

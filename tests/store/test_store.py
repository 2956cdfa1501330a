import hashlib
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planforge.runtime.errors import InputError, PlanforgeError
from planforge.sources.files import contents_digest
from planforge.steps.calibrate import CalibrateStep, RangesConfig
from planforge.store import hashes
from planforge.store.blobs import DamagedRecordError
from planforge.store.documents import digest_of
from planforge.store.hashes import HashedFile
from planforge.store.manifest import Slot
from planforge.store.store import Store
from tests.support.projects import snapshot

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "store")
    store.create()
    return store


def damage(path):
    path.chmod(0o644)
    path.write_bytes(path.read_bytes()[:-1] + b"?")


def test_an_object_is_read_only_under_its_digest(store):
    with store.scratch() as scratch:
        (scratch / "file").write_bytes(b"plan")
        digest = store.objects.take(scratch / "file")
    assert digest == hashlib.sha256(b"plan").hexdigest()
    assert store.objects.path(digest).stat().st_mode & 0o222 == 0


def test_a_damaged_object_is_not_held_not_copied_and_healed_by_the_next_put(store, tmp_path):
    digest = store.objects.put_bytes(b"plan")
    damage(store.objects.path(digest))
    (tmp_path / "out").write_bytes(b"earlier")
    with pytest.raises(PlanforgeError, match="planforge verify"):
        store.objects.copy_out(digest, tmp_path / "out")
    assert ((tmp_path / "out").read_bytes(), store.holds(digest)) == (b"earlier", False)
    store.objects.put_bytes(b"plan")
    assert store.holds(digest)


def test_an_edited_record_is_never_believed(store):
    digest = store.records.put({"verdict": "fail"})
    damage(store.records.path(digest))
    with pytest.raises(DamagedRecordError):
        store.records.get(digest)


def test_a_store_from_a_newer_format_is_refused_untouched(built):
    (built.path / ".planforge/format.json").write_text('{"format": 2}')
    before = snapshot(built.path)
    for command in ("status", "build", "verify", "gc"):
        output = built.run(command)
        assert (output.status, "Upgrade planforge" in output.stderr) == (2, True)
    assert snapshot(built.path) == before


def test_a_folder_of_other_files_is_not_taken_for_a_store(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="is not empty"):
        Store(tmp_path)


def test_an_unchanged_file_is_read_once_and_a_rewritten_one_again(store, tmp_path, monkeypatch):
    path, read = tmp_path / "weights", []
    path.write_bytes(b"old")
    monkeypatch.setattr(hashes, "_CLOCK_TICK_NS", -(10**12))
    monkeypatch.setattr(hashes, "sha256", lambda path, real=hashes.sha256: read.append(path) or real(path))
    first = store.hashes.hash(str(path))
    store.hashes.save()
    assert (Store(store.root).hashes.hash(str(path)), len(read)) == (first, 1)
    times = path.stat()
    while not first.has_changed():  # the same size and modification time, as `rsync --times` can leave
        path.write_bytes(b"new")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert Store(store.root).hashes.hash(str(path)).sha256 == hashlib.sha256(b"new").hexdigest()


def test_a_file_written_just_now_is_not_remembered(store, tmp_path):
    (tmp_path / "weights").write_bytes(b"still being written")
    store.hashes.hash(str(tmp_path / "weights"))
    store.hashes.save()
    assert store.cache.get("hashes") is None


digests = st.binary().map(lambda data: hashlib.sha256(data).hexdigest())
files = st.dictionaries(st.text(max_size=8), digests, max_size=4)


def key_of(files, percentile, name):
    hashed = {role: HashedFile(f"/{name}/{role}", digest, name) for role, digest in files.items()}
    step = CalibrateStep(None, Slot("calibration_cache", name, name, name))
    config = RangesConfig(method="percentile", percentile=percentile)
    vars(step).update(config=config, files=hashed, datasets={}, needs={})
    return step.key({})


@seeded
@given(files, files, st.floats(51, 100), st.floats(51, 100), st.text(), st.text())
def test_keys_are_equal_exactly_when_contents_and_settings_are(one, other, first, second, name, renamed):
    key = key_of(one, first, name)
    assert key_of(dict(reversed(one.items())), first, renamed) == key
    assert (key_of(other, first, name) == key) == (one == other)
    assert (key_of(one, second, name) == key) == (first == second)


@seeded
@given(st.lists(digests, min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_a_datasets_digest_ignores_names_and_order_but_counts_copies(contents, random):
    def digest(contents, prefix):
        samples = [
            {"name": f"{prefix}{n}", "class": None, "files": {"": each}} for n, each in enumerate(contents)
        ]
        return contents_digest({"dataset": prefix, "samples": samples})

    assert digest(random.sample(contents, len(contents)), "b") == digest(contents, "a")
    assert digest([*contents, contents[0]], "a") != digest(contents, "a")


def test_documents_are_hashed_in_a_form_that_must_never_change():
    assert digest_of({"b": (1, 2.5), "a": "é"}) == hashlib.sha256(b'{"a":"\\u00e9","b":[1,2.5]}').hexdigest()

import shutil
import subprocess
import sys
from collections import Counter

import pytest

from planforge.datasets.listing import hold_out
from planforge.runtime.errors import InputError
from tests.datasets.helpers import listed


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def names(path, **settings):
    return [sample.name for sample in listed(path, **settings)]


def test_pictures_are_found_at_any_depth_past_clutter(tmp_path):
    pictures = ["A.JPG", "day one/b c.jpeg", "day one/deep/ü 猫.webp", "e.BMP", "f.tiff"]
    clutter = ["._A.JPG", "Thumbs.db", "A.txt", "A.npy", "labels/e.xml", ".cache/x.png", "__MACOSX/f.png"]
    assert names(tree(tmp_path, *pictures, *clutter)) == pictures


def test_links_are_followed_but_no_folder_is_visited_twice(tmp_path):
    root = tree(tmp_path / "set", "real/a.png")
    tree(tmp_path, "elsewhere/b.png", "c.png")
    (root / "more").symlink_to(tmp_path / "elsewhere")
    (root / "c.png").symlink_to(tmp_path / "c.png")
    (root / "alias").symlink_to("real")
    (root / "real/loop").symlink_to(root)
    (root / "self.png").symlink_to("self.png")
    assert names(root) == ["c.png", "more/b.png", "real/a.png"]


def test_samples_are_spread_across_the_tree(tmp_path):
    tree(tmp_path, *(f"{camera}/{frame:03}.jpg" for camera in "abc" for frame in range(200)))
    assert len(listed(tmp_path)) == 500
    assert Counter(sample.class_index for sample in listed(tmp_path, samples=30)) == {0: 10, 1: 10, 2: 10}


def test_class_indices_count_unpicked_and_empty_classes(tmp_path):
    tree(tmp_path, "ant/1.jpg", "bee/notes.txt", "cat/1.jpg", "dog/young/1.jpg", "eel/1.jpg")
    assert [sample.class_index for sample in listed(tmp_path, samples=2)] == [0, 3]


def test_classes_can_be_put_in_the_models_order(tmp_path):
    tree(tmp_path, "cat/1.jpg", "dog/1.jpg")
    assert [sample.class_index for sample in listed(tmp_path, classes=["dog", "eel", "cat"])] == [2, 0]
    with pytest.raises(InputError, match=r"none of its `classes` \(cat/1.jpg\)"):
        listed(tmp_path, classes=["dog"])


@pytest.mark.parametrize("files", [("a.jpg", "b/1.jpg", "c/1.jpg"), ("only/1.jpg", "only/2.jpg")])
def test_folders_that_are_not_classes_give_no_labels(tmp_path, files):
    assert {sample.class_index for sample in listed(tree(tmp_path, *files))} == {None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_file_stands_for_a_folder(tmp_path, encoding):
    root = tree(tmp_path / "set", "cat/a b.jpg", "dog/ü.png", "dog/c.jpg")
    lines = ["# chosen", "set\\dog\\ü.png", "", f'"{root}/cat/a b.jpg"', " ./set/dog/c.jpg ", "set/dog/c.jpg"]
    (tmp_path / "list.txt").write_text("\r\n".join(lines), encoding)
    assert listed(tmp_path / "list.txt") == listed(root)


@pytest.mark.parametrize("line", ["b.jpg,0", '"b.jpg","0"', "b.jpg,0,\n,,", "b.jpg;0.0"])
def test_a_list_file_may_give_class_indices(tmp_path, line):
    tree(tmp_path, "a 1.jpg", "b.jpg")
    (tmp_path / "val.txt").write_text(f"a 1.jpg 65\n{line}\n")
    assert [(s.name, s.class_index) for s in listed(tmp_path / "val.txt")] == [("a 1.jpg", 65), ("b.jpg", 0)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"gone.jpg", "lists .*gone.jpg, which does not exist"), (b"\nnotes", "line 2"), (b"PK\0\0", "unpack")],
)
def test_a_wrong_list_file_is_refused(tmp_path, contents, message):
    (tmp_path / "list").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        listed(tmp_path / "list")


def test_names_survive_a_move(tmp_path):
    tree(tmp_path / "here", "x/a.jpg", "y/b.jpg")
    (tmp_path / "here/list.txt").write_text("x/a.jpg\ny/b.jpg")
    shutil.copytree(tmp_path / "here", tmp_path / "over/there")
    assert names(tmp_path / "here/list.txt") == names(tmp_path / "over/there/list.txt")


def test_folders_are_paired_by_stem(tmp_path):
    tree(tmp_path, "cam0/run/1.png", "cam0/2.png", "cam1/run/1.jpg", "cam1/2.jpg")
    paths = {"left": tmp_path / "cam0", "right": tmp_path / "cam1"}
    assert listed(paths)[1].files == {
        "left": f"{tmp_path}/cam0/run/1.png",
        "right": f"{tmp_path}/cam1/run/1.jpg",
    }


@pytest.mark.parametrize(
    ("extra", "message"),
    [("cam0/7.png", r"cam1 has no picture for 1 of 2 stems \(7\)"), ("cam0/1.jpg", "same stem")],
)
def test_a_picture_without_exactly_one_partner_is_named(tmp_path, extra, message):
    tree(tmp_path, "cam0/1.png", "cam1/1.png", extra)
    with pytest.raises(InputError, match=message):
        listed({"left": tmp_path / "cam0", "right": tmp_path / "cam1"})


@pytest.mark.parametrize(
    ("folder", "message"), [("imgaes", "does not exist"), ("empty", "holds no samples"), ("mixed", "both")]
)
def test_a_mistyped_empty_or_mixed_folder_is_refused(tmp_path, folder, message):
    tree(tmp_path, "empty/Thumbs.db", "mixed/a.jpg", "mixed/a.npz")
    with pytest.raises(InputError, match=f"dataset street: .*{folder} .*{message}"):
        listed(tmp_path / folder)


@pytest.mark.parametrize(("total", "held"), [(1, 0), (2, 1), (7, 1), (12, 3), (50, 8), (500, 50)])
def test_about_a_tenth_is_held_out(total, held):
    calibration, validation = hold_out(range(total))
    assert len(validation) == held
    assert sorted(calibration + validation) == list(range(total))


def test_held_out_samples_come_from_the_whole_set():
    assert Counter(index // 100 for index in hold_out(range(500))[1]) == dict.fromkeys(range(5), 10)


def test_planning_imports_nothing_heavy():
    code = (
        "import sys, planforge.datasets.listing, planforge.tasks.table, planforge.calibration.cache;"
        "print(*{'numpy', 'cv2', 'PIL', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""

"""What holds for a worker wherever it runs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from planforge.runtime.errors import InputError, PlanforgeError, UnreachableError
from planforge.runtime.messages import ShapeRange
from planforge.targets.worker import CancelledError
from tests.support.programs import find_program
from tests.targets.watching import assert_all_end


def test_a_request_and_its_reply_arrive_as_they_were(anywhere, stunts):
    value = {"x": ShapeRange((1,), (2,), (3,)), "long": "\N{SNOWMAN}" * 100_000, 7: None}
    assert anywhere().ask(stunts.Echo(value)) == value


def test_reply_files_land_in_the_callers_folder(anywhere, stunts, tmp_path):
    first, again = anywhere().call(stunts.Produce(700_000), tmp_path / "out")
    assert first == again == tmp_path / "out/deep/result.bin"
    assert first.stat().st_size == 700_000
    assert list(first.parent.iterdir()) == [first]


def test_native_output_becomes_a_log_and_cannot_forge_a_reply(anywhere, stunts, heard):
    assert anywhere().ask(stunts.Chatter()) == "real"
    assert heard.said("warning") == ["two\nlines \N{SNOWMAN}"]
    assert "from C, with no newline" in heard.said("debug")
    assert (heard.steps[0], heard.steps[-1]) == (("counting", 0, 1000), ("counting", 1000, 1000))


def test_an_error_keeps_its_class_and_names_the_callers_file(anywhere, stunts):
    with pytest.raises(InputError) as caught:
        anywhere().ask(stunts.Raise("InputError", Path(__file__)))
    assert str(caught.value) == f"cannot use {__file__}"


def test_an_unforeseen_error_is_named_and_its_traceback_logged(local, stunts, heard):
    with pytest.raises(PlanforgeError, match="KeyError: 'cannot use it'"):
        local().ask(stunts.Raise("KeyError"))
    assert any("stunts.py" in line for line in heard.said("debug"))


@pytest.mark.parametrize("parent", [False, True], ids=["job", "whole worker"])
def test_status_137_suggests_a_smaller_workspace_and_is_not_retried(anywhere, stunts, heard, parent):
    with pytest.raises(PlanforgeError, match=r"status 137.*out of memory.*smaller workspace") as caught:
        anywhere().ask(stunts.Die(int(signal.SIGKILL), parent))
    assert not isinstance(caught.value, UnreachableError)
    assert not heard.said("warning")


def test_a_crash_is_named_with_its_last_words(local, stunts):
    with pytest.raises(
        PlanforgeError, match=r"(?s)crashed with SIGABRT.*TensorRT or CUDA.*last words.*stunts\.py"
    ):
        local().ask(stunts.Die(int(signal.SIGABRT)))


def test_a_long_native_call_is_no_silence(anywhere, stunts):
    assert anywhere(silence_timeout=3, retries=0).ask(stunts.HoldTheGil(4)) == "woke"


def test_a_job_that_outlasts_its_limit_is_ended(local, stunts, heard):
    with pytest.raises(PlanforgeError, match=r"ended after 1 s.*job_timeout"):
        local(job_timeout=1).ask(stunts.HoldTheGil())
    assert_all_end(heard.said("info")[0].split())


def test_an_interrupt_ends_the_job_and_all_it_started(anywhere, stunts, heard):
    heard.on_info = lambda _: signal.default_int_handler(signal.SIGINT, None)
    with pytest.raises(KeyboardInterrupt):
        anywhere().ask(stunts.HoldTheGil())
    assert_all_end(heard.said("info")[0].split())


def test_cancel_ends_the_job_and_refuses_the_next(anywhere, stunts, heard):
    worker = anywhere()
    heard.on_info = lambda _: worker.cancel()
    for request in (stunts.HoldTheGil(), stunts.Echo(1)):
        with pytest.raises(CancelledError):
            worker.ask(request)
    assert_all_end(heard.said("info")[0].split())


CALLER = """
import pathlib, sys, planforge.runtime
from planforge.runtime.progress import Reporter
from planforge.targets import link, settings, worker
planforge.runtime.__path__ = [sys.argv[1]]
link.worker_code = lambda: link.Code.read(pathlib.Path(sys.argv[1]))
from planforge.runtime.stunts import HoldTheGil
class Printer(Reporter):
    def log(self, level, message):
        print(message, flush=True)
connection = settings.Connection.model_validate_json(sys.argv[2])
worker.Worker("t", connection, Printer()).call(HoldTheGil(), pathlib.Path(sys.argv[3]))
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_killing_the_caller_ends_the_job(anywhere, code_with_stunts, tmp_path, how):
    arguments = [code_with_stunts.folder, anywhere().connection.model_dump_json(), tmp_path]
    with subprocess.Popen([sys.executable, "-c", CALLER, *arguments], stdout=subprocess.PIPE) as caller:
        pids = caller.stdout.readline().decode().split()
        caller.send_signal(how)
        assert caller.wait(30) == -how
    assert_all_end(pids)


@pytest.mark.needs("python3.8")
def test_python_38_serves_host_requests_without_the_pipelines_packages(anywhere, stunts, monkeypatch):
    packages = str(Path(pytest.__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", packages)
    seen = anywhere(python=find_program("python3.8"), device=3).ask(stunts.Describe())
    assert (seen["version"], seen["job"]) == ((3, 8), ("rtx", 3))
    assert not {packages, ""} & set(seen["path"])
    assert not {"numpy", "planforge.runtime.tensorrt.toolkit"} & set(seen["modules"])


def test_the_pipelines_own_python_keeps_its_pythonpath(local, stunts, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert str(tmp_path) in local().ask(stunts.Describe())["path"]


def test_a_module_in_the_current_folder_shadows_nothing(local, stunts, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    assert local().ask(stunts.Echo(1)) == 1


def test_python_36_is_refused(local, stunts, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 6, 9)")
    with pytest.raises(InputError, match=r"is Python 3\.6.*needs 3\.8.*JetPack 5"):
        local(env={"PYTHONPATH": str(tmp_path)}).ask(stunts.Echo(1))


def test_a_missing_python_is_named(anywhere, stunts):
    with pytest.raises(InputError, match="cannot start /no/such/python"):
        anywhere(python="/no/such/python").ask(stunts.Echo(1))


def test_settings_that_look_like_shell_stay_text(anywhere, stunts, tmp_path):
    trap = f"touch {tmp_path}/sprung"
    env = {"A": f"$({trap})", "B": f"'; {trap}; '", "C": f"\\'\n{trap} #`{trap}`", "D": "~/* $HOME !!"}
    python = tmp_path / "py thon;$(false)'"
    python.symlink_to(sys.executable)
    worker = anywhere(env=env, python=str(python), cache_dir=f"{tmp_path}/$(false)');#\"")
    assert env.items() <= worker.ask(stunts.Describe())["environment"].items()
    assert not (tmp_path / "sprung").exists()


def test_a_prefix_wraps_the_worker_and_files_are_sent_into_it(anywhere, stunts, tmp_path):
    worker = anywhere(
        command_prefix="env -i 'INSIDE=the box'", env={"A": "1"}, cache_dir=str(tmp_path / "box")
    )
    seen = worker.ask(stunts.Describe())["environment"]
    assert (seen["INSIDE"], seen["A"], seen.get("HOME")) == ("the box", "1", None)
    (place,) = worker.ask(stunts.Locate((Path(__file__),)))
    assert Path(place).parent == tmp_path / "box/files"


def test_a_container_without_stdin_is_explained(local, stunts):
    prefix = ["sh", "-c", '"$@" </dev/null', "sh"]
    with pytest.raises(PlanforgeError, match="a container needs -i"):
        local(command_prefix=prefix, python=sys.executable).ask(stunts.Echo(1))

"""A user who never opens a terminal, with two targets of which one has fewer variants."""

import re

import dagster as dg
import pytest

from tests.automation.unattended import Ui
from tests.support import models, shipping
from tests.support.browser import browsing
from tests.support.projects import classifier_project
from tests.support.servers import listens

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium")]


class User:
    def __init__(self, ui, page):
        self.ui, self.page = ui, page

    def opens(self, path):
        self.ui.until(lambda: listens(self.ui.port), "the web server listened")
        self.page.goto(f"http://127.0.0.1:{self.ui.port}/{path}")

    def presses(self, name, within=None):
        buttons = (within or self.page).get_by_role("button")
        buttons.filter(has_text=re.compile(f"^{name}", re.IGNORECASE)).first.click()

    def sees(self, text):
        self.page.get_by_text(text).first.wait_for()

    def sees_check(self, asset, check, text):
        self.opens(f"assets/{asset}?view=checks&checkDetail={check}")
        self.sees(text)

    def launches(self, press):
        """The status of the one run that it starts."""
        before = len(self.ui.runs())
        press()
        self.ui.until(lambda: any(run.is_finished for run in self.ui.runs()[before:]), "the run ended")
        return self.ui.runs()[before].status

    def waits_for(self, said):
        self.ui.until(lambda: said in self.ui.last_said("follow_up"), f"the sensor said: {said}")


def test_the_buttons_work_and_the_pages_tell_the_truth(tmp_path):
    folder = classifier_project(tmp_path / "project", ["fp32", "fp16"], ["desktop", "laptop"])
    folder.content["watch"] = {"enabled": False, "every": 2}
    folder.content["targets"]["laptop"] |= {"workspace": "2GiB"}
    missed = {"variants": ["fp16"], "accuracy": {"min_snr_db": 200}}
    folder.content["models"]["net"]["overrides"] = {"laptop": missed}
    folder.save()
    no_welcome = {"nux": {"enabled": False}}
    with Ui(folder, tmp_path / "home", no_welcome) as ui, browsing(f"http://127.0.0.1:{ui.port}/") as tab:
        user = User(ui, tab.page)
        user.waits_for("nothing to finish")

        user.opens("asset-groups")
        user.presses("Materialize all")
        for button in ("All", "Launch backfill"):
            user.presses(button, within=tab.page.get_by_role("dialog"))
        ui.until(lambda: any(each.backfill_end_timestamp for each in ui.instance.get_backfills()), "it ended")
        assert [each.status.name for each in ui.instance.get_backfills()] == ["COMPLETED_SUCCESS"]
        user.opens("assets/net/release")
        user.sees("has no `deploy_to`")
        user.opens("assets/net/fp16/engine")
        user.sees("(simulated, on held-out data)")

        user.sees_check("net/fp16/engine", "accuracy", "On laptop: logits: SNR")
        assert user.launches(lambda: user.presses("Execute all")) == dg.DagsterRunStatus.SUCCESS
        user.sees_check("net/fp16/engine", "accuracy", "It will not be released")
        tab.page.get_by_role("tab", name="Partitions").last.click()
        user.sees("Passed (1)")
        user.sees("Failed (1)")
        user.sees_check("net/fp16/engine", "fresh", "It is made from today's inputs")

        folder.file.write_text("models: [")
        user.waits_for("this is not YAML")
        user.opens("asset-groups")
        user.presses("Reload definitions")
        user.sees("mistake_in_project_file")
        shipping.ship(shipping.shippable(folder), "net")
        user.waits_for("nothing to finish")

        shipping.flip_byte(shipping.live(folder) / "net.engine")
        user.opens("locations/planforge/jobs/audit/playground")
        assert user.launches(lambda: user.presses("Launch Run")) == dg.DagsterRunStatus.SUCCESS
        user.sees_check("net/deployment", "audit", "here: modified")

        folder.write_model(models.classifier(seed=1))
        user.sees_check("net/fp32/engine", "fresh", "It is stale")

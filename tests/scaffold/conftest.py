import pytest

from planforge.project.loader import load_project
from tests.support import models
from tests.support.projects import planforge


@pytest.fixture
def init(tmp_path, monkeypatch):
    """Runs `init` on a model in a new folder. What it wrote is the result's `project`, `net` and `text`."""
    monkeypatch.chdir(tmp_path)

    def run(model, *flags):
        output = planforge("init", models.write_model(model, "net.onnx"), *flags)
        assert output.status == 0, output.stderr
        return Written(output, tmp_path / "planforge.yaml")

    return run


class Written:
    def __init__(self, output, path):
        self.output, self.said, self.text = output, output.stdout, path.read_text()
        self.project = load_project(path)
        self.net = self.project.models["net"]
        self.image = next((each.image for each in self.net.inputs.values()), None)

    def line(self, subject):
        return next(line for line in self.said.splitlines()[::-1] if line.startswith(f"{subject}  "))

"""The top level of the project file, and its JSON Schema."""

import ast
import inspect
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator

from planforge.datasets.settings import DatasetSettings
from planforge.project.automation import ScheduleSettings, WatchSettings
from planforge.project.model import Model
from planforge.project.remote import RemotePlace
from planforge.project.shipping import Destination, ReleaseSettings
from planforge.project.tuning import Tuning
from planforge.settings import LocalPath, Name, Settings, short_for
from planforge.targets.settings import Connection

DEFAULT_TARGET = "local"
ANCHOR_PREFIX = "x-"  # top-level keys that only hold YAML anchors


class Target(Destination, Tuning, Connection):
    """A kind of device to build for."""


class ProjectSettings(Settings, title="Project"):
    """A planforge project. Local paths are relative to this file."""

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)] = 1
    """The version of this file's format."""
    store: LocalPath = Field(Path(".planforge"), validate_default=True)
    """The folder that holds everything built, and its lineage."""
    remote: RemotePlace | None = Field(None, repr=False)
    """Where the team shares its results, releases and revocations: a folder, or a URL such as s3://team/x."""
    targets: Annotated[dict[Name, Target], Field(min_length=1)] = Field(
        default_factory=lambda: {DEFAULT_TARGET: Target()}
    )
    """The devices to build for. Default: this machine, as `local`."""
    datasets: dict[Name, Annotated[DatasetSettings, short_for("path", DatasetSettings)]] = Field(
        default_factory=dict
    )
    """Samples to calibrate and validate on."""
    models: Annotated[dict[Name, Annotated[Model, short_for("onnx", Model)]], Field(min_length=1)]
    """The ONNX files to build engines from."""
    releases: dict[Name, ReleaseSettings] = Field(default_factory=dict)
    """What ships together. Default: each model is a release of its own name."""
    schedule: Annotated[ScheduleSettings, short_for("cron", ScheduleSettings)] | None = None
    """When to rebuild what is stale."""
    watch: Annotated[WatchSettings, short_for("enabled", WatchSettings, bool)] = Field(
        default_factory=lambda: WatchSettings(enabled=False)
    )
    """Rebuild as soon as a model, a dataset or this file changes."""
    fleet: bool = False
    """Build on several machines. A target without `ssh` is then the machine that serves its Celery queue."""

    _path: Path = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        self._path = context["path"]

    @property
    def path(self) -> Path:
        return self._path

    @field_validator("models")
    @classmethod
    def _leave_asset_keys_free(cls, models: dict[str, Model]) -> dict[str, Model]:
        if "datasets" in models:
            raise ValueError("a model cannot be called 'datasets', which starts the asset keys of datasets")
        return models


def json_schema(top: type[Settings]) -> dict[str, Any]:
    """The JSON Schema of a section, with each field's docstring as its description."""
    schema = top.model_json_schema()
    sections = {section.__name__: section for section in _subclasses(Settings)}
    for name, definition in {top.__name__: schema, **schema["$defs"]}.items():
        section = sections[name]
        for field, text in _docstrings(section).items():
            key = section.model_fields[field].alias or field
            # Of a key with several spellings, the schema shows the first.
            shown = getattr(section.model_fields[field].validation_alias, "choices", [key])[0]
            definition["properties"][shown]["description"] = text
        if "required" not in definition or name == "Variant":
            definition["type"] = ["object", "null"]
    schema["$defs"]["Variant"].pop("required")  # the name may give the precision
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "patternProperties": {f"^{ANCHOR_PREFIX}": {}},
    }


def _subclasses(base: type[Settings]) -> list[type[Settings]]:
    return [found for child in base.__subclasses__() for found in (child, *_subclasses(child))]


def _docstrings(section: type[Settings]) -> dict[str, str]:
    """The fields' docstrings. pydantic can collect them, but would parse the source on every start."""
    found = {}
    for base in reversed(section.__mro__):
        if issubclass(base, Settings):
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            assert isinstance(definition, ast.ClassDef)
            for pair in pairwise(definition.body):
                match pair:
                    case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                        found[field] = inspect.cleandoc(text)
    return found

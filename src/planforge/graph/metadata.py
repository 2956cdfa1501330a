"""What Ultralytics and YOLOv5 write into an ONNX file's metadata. Each value is a Python `str()`."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_DESCRIPTIVE = (
    *("description", "author", "date", "version", "license", "docs"),
    *("task", "names", "head", "stride", "end2end", "args", "kpt_shape", "kpt_names"),
)
_TASKS = {"segment": "instance segmentation", "semantic": "segment"}


@dataclass(frozen=True)
class YoloMetadata:
    entries: Mapping[str, str]

    @property
    def is_yolo(self) -> bool:
        return "stride" in self.entries and "names" in self.entries

    @property
    def is_ultralytics(self) -> bool:
        """YOLOv5 writes no task."""
        return self.is_yolo and "task" in self.entries

    @property
    def task(self) -> str | None:
        """In planforge's words, where `segment` is semantic. It may be one that has no metric here."""
        task = self.entries.get("task")
        return _TASKS.get(task, task) if task else None

    @property
    def descriptive(self) -> dict[str, str]:
        """The entries that tell what the model is. Its sizes are left out, since an engine has its own."""
        return {key: self.entries[key] for key in _DESCRIPTIVE if key in self.entries}

    def literal(self, key: str) -> Any:
        """The value as JSON would hold it, or None if it is missing or malformed."""
        try:
            return json.loads(json.dumps(ast.literal_eval(self.entries[key])))
        except (KeyError, ValueError, SyntaxError, TypeError, RecursionError):
            return None

"""The table as CSV and Parquet."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args, get_type_hints

import pandas as pd

from planforge.reports.row import Row
from planforge.reports.stored import CSV, PARQUET
from planforge.runtime.files import replacing

_DTYPES = {bool: "boolean", int: "Int64", float: "Float64"}
_FORMULA = re.compile(r"^(?=\s*[=+\-@]|[\t\r'])")


def write_files(rows: Sequence[Row], folder: Path) -> None:
    frame = frame_of(rows)
    with replacing(folder / PARQUET) as temporary:
        frame.to_parquet(temporary, index=False)
    texts: pd.DataFrame = frame.select_dtypes("string")
    frame[texts.columns] = texts.map(_inert, na_action="ignore")
    with replacing(folder / CSV) as temporary:
        frame.to_csv(temporary, index=False, lineterminator="\r\n")


def frame_of(rows: Sequence[Row]) -> pd.DataFrame:
    """Each column has its type even when it is empty, so that files from any project can be joined."""
    frame = pd.DataFrame(
        {
            name: pd.Series([_encodable(getattr(row, name)) for row in rows], dtype=_dtype(hint))
            for name, hint in get_type_hints(Row).items()
        }
    )
    frame["recorded_at"] = pd.to_datetime(frame["recorded_at"], utc=True, format="ISO8601").dt.as_unit("us")
    return frame


def _dtype(hint: type) -> str:
    return next((_DTYPES[kind] for kind in (hint, *get_args(hint)) if kind in _DTYPES), "string")


def _encodable(value: Any) -> Any:
    """A message may quote a file name that is not UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _inert(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, quoted or not, unless an apostrophe leads it."""
    return _FORMULA.sub("'", text)

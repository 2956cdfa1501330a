"""The setting `remote`. No error quotes its value, which may hold a password."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from planforge.locations import SIGN_IN
from planforge.runtime.files import expanded

_FORMS = "write a URL like s3://bucket/folder, or a folder like /mnt/team/planforge"


def _place(value: Any, info: ValidationInfo) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(_FORMS)
    value = value.strip()
    if not value.isprintable() or "\\" in value.partition("://")[0]:
        raise ValueError(f"this holds a backslash or a control character; {_FORMS}")
    if re.search(r"(^|/)\$\w|\$\{", value):
        raise ValueError("variables are not expanded here; write the place in full")
    scheme, is_url, rest = value.partition("://")
    if not is_url:
        return _folder(value, info)
    return _folder(rest, info) if scheme.lower() == "file" else _url(scheme.lower(), rest)


def _url(scheme: str, rest: str) -> str:
    if not rest.strip("/"):
        raise ValueError(f"this names no place; {_FORMS}")
    if scheme in SIGN_IN and re.search("[:@]", rest.partition("/")[0]):
        server = ", and AWS_ENDPOINT_URL for a server of your own" * (scheme == "s3")
        raise ValueError(f"{scheme}:// takes no credentials or port; set {SIGN_IN[scheme]}{server}")
    if re.match("[^/@]*:[^@]*[/?#].*@", rest):
        raise ValueError(
            "a password with /, ? or # cannot stand in a URL; leave it out, and give it in fsspec's "
            "configuration"
        )
    return f"{scheme}://{rest}"


def _folder(path: str, info: ValidationInfo) -> str:
    if re.match(r"[\w.@+-]+:", path):
        raise ValueError(f"this is neither a URL nor a folder; {_FORMS}")
    home: Path = (info.context or {}).get("folder", Path.cwd())
    folder = Path(os.path.normpath(home / expanded(path)))
    if "store" in info.data and folder.is_relative_to(os.path.normpath(info.data["store"])):
        raise ValueError(f"{folder} is in the store; name a folder that the other machines reach")
    return str(folder)


RemotePlace = Annotated[str, BeforeValidator(_place)]
"""A URL, or a folder as an absolute path."""

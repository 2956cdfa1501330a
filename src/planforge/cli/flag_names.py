"""Rewording messages for the commands that have no project file, so that they name flags instead of keys."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from planforge.runtime.errors import PlanforgeError

_IMAGE_KEYS = "color|resize|scale|mean|std"
_FLAGS = [
    # Where the schema found a fault.
    (rf"(?m)^models\.\S+\.image\.({_IMAGE_KEYS})\S*:", r"--\1:"),
    (r"(?m)^models\.\S+\.(shape|value)\b\S*:", r"--\1:"),
    (r"(?m)^models\.\S+\.profiles\S*:", "--dim:"),
    (r"(?m)^targets\.local\.workspace:", "--workspace-mb:"),
    (r"(?m)^(?:targets\.local|models\.\S+)\.(precision|method|runtime|python|device|typing)\S*:", r"--\1:"),
    (r"(?m)^targets\.local\.tactic_sources\S*:", "--tactic-sources:"),
    (r"(?m)^models\.\S+: ", ""),
    # Remedies.
    (r"dataset samples\b", "--images-dir"),
    (r"give the others a `value`, [^\n]*?, or", "give the others a --value, or"),
    (r"`inputs\.(\S+)\.value`", r"--value \1=NUMBERS"),
    (r"`(calibration|validation): \{dataset: NAME\}`", "--images-dir"),
    (r"`calibration: \{cache: FILE\}`", "--calibration-cache"),
    (r"`tactic_sources: \[(.*?)\]`", lambda match: f"--tactic-sources {match[1].replace(' ', '')}"),
    (r"(under (the model's )?`plugins`( in the project file)?, or )?with --plugin_lib", "with --plugin-lib"),
    (r"(under|as) `plugins`", "with --plugin-lib"),
    (r"`tune`|`tune\.minutes: (\S+)`", lambda match: " ".join(filter(None, ["--tune-minutes", match[1]]))),
    (r"`precision: auto`", "--precision auto"),
    (r"`tactic_sources`", "--tactic-sources"),
    (r"`workspace`", "--workspace-mb"),
    (r"`profiles`", "--dim"),
    (r"(?:the target's )?`(python|device|register|shape|value)`", r"--\1"),
    (rf"`({_IMAGE_KEYS})`( from its `image`)?", r"--\1"),
    (rf"`({_IMAGE_KEYS}|method|runtime|typing): (\S+)`", r"--\1 \2"),
    (r"`keep_fp32`", "`keep_fp32` (in a project file: see `planforge init`)"),
    (r"`accuracy: \{.*?\}`", r"\g<0> (in a project file: see `planforge init`)"),
]


def in_flags(message: str) -> str:
    for pattern, flag in _FLAGS:
        message = re.sub(pattern, flag, message)  # type: ignore[call-overload]
    return message


@contextmanager
def naming_flags() -> Iterator[None]:
    try:
        yield
    except PlanforgeError as error:
        error.args = (in_flags(str(error)),)
        raise

"""What the project file says about rebuilding unattended."""

import re
import zoneinfo
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, Field

from planforge.settings import Settings, hint

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}


def _cron(value: str) -> str:
    """Refuses what Dagster would refuse, without importing Dagster."""
    from cronsim import CronSim, CronSimError

    fields = _CRON_ALIASES.get(value.strip().lower(), value).split()
    try:
        if len(fields) != 5:
            raise CronSimError(f"it has {len(fields)} fields")
        if re.search("[LW]", fields[2], re.IGNORECASE) and fields[2].upper() != "L":
            raise CronSimError("bad day-of-month")
        if fields[4].upper().endswith("L"):
            raise CronSimError("bad day-of-week")
        CronSim(" ".join(fields), datetime.now())
    except CronSimError as error:
        raise ValueError(
            f"{value!r} is not a cron expression: {str(error).lower()}; give the minute, hour, day, month "
            'and weekday, such as "0 6 * * 1-5"'
        ) from None
    return " ".join(fields)


def _time_zone(value: str) -> str:
    try:
        zoneinfo.ZoneInfo(value)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        nearest = hint(value, zoneinfo.available_timezones())
        remedy = nearest if nearest.endswith("?") else "write it like Europe/Berlin"
        raise ValueError(f"{value!r} is not a time zone; {remedy}") from None
    return value


Cron = Annotated[str, AfterValidator(_cron)]


class ScheduleSettings(Settings):
    cron: Cron
    """When to rebuild what is stale, such as "0 6 * * *"."""
    timezone: Annotated[str, AfterValidator(_time_zone)] = "UTC"
    """The time zone of `cron`, such as Europe/Berlin."""


class WatchSettings(Settings):
    enabled: bool = True
    """Whether the sensor starts switched on."""
    every: Annotated[int, Field(ge=1, le=24 * 3600)] = 30
    """Seconds between checks for changed files."""
    settle: Annotated[float, Field(ge=0, le=24 * 3600)] = 30
    """Seconds that a file or folder must stay unchanged before the sensor or the schedule builds from it."""

"""What the project file says about releases and where they go."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from planforge.project.automation import Cron
from planforge.settings import Count, LocalPath, ModelName, OneOrMore, Settings, TargetName
from planforge.targets.settings import Host, Text

_Limit = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Destination(Settings):
    deploy_to: Annotated[Text, Field(min_length=1)] | None = None
    """The folder that releases are deployed to: on each host, or here for a local target."""
    hosts: Annotated[tuple[Host, ...], OneOrMore] = ()
    """The machines to deploy to. Default: the one that builds."""
    accept_simulated: bool = False
    """Release engines whose accuracy was simulated rather than measured."""
    accept_generated: bool | None = None
    """Release engines that were judged on generated inputs. Default: as `accept_simulated`."""
    auto_deploy: bool = False
    """Deploy what the schedule and the sensor build, once it has passed its gates."""
    audit_cron: Cron | None = "0 7 * * *"
    """When the daemon audits what is deployed, in the time zone of `schedule`. null turns that off."""
    keep_releases: Count = 3
    """How many releases before the live one stay on each host and in the store, to roll back to."""
    signing_key: LocalPath | None = None
    """An Ed25519 private key in PEM form that signs each release. `planforge keygen` makes one."""

    @model_validator(mode="after")
    def _have_somewhere_to_deploy(self) -> Self:
        if re.match(r"\$\{?HOME\b", self.deploy_to or ""):
            raise ValueError("variables in `deploy_to` are not expanded; write ~ for the home folder")
        if self.deploy_to is None and self.auto_deploy:
            raise ValueError("`auto_deploy` needs a folder to deploy to; add `deploy_to: FOLDER`")
        return self


class ReleaseSettings(Settings):
    models: Annotated[tuple[ModelName, ...], Field(min_length=1), OneOrMore]
    """The models that ship and roll back as one."""
    variant: str | dict[ModelName, str] = Field(default_factory=dict)
    """The variant to ship, for all or by model. Default: the fastest that passed its gates."""
    max_latency_ms: _Limit | dict[TargetName, _Limit] | None = None
    """The most median compute time that each engine may take, for all or by target."""
    max_slowdown: _Limit | None = None
    """How much slower than in the last release an engine may be: 0.1 is 10%."""
    max_snr_drop_db: _Limit | None = None
    """How far an engine's signal-to-noise ratio may fall below that of the last release."""
    max_task_drop: _Limit | None = None
    """How far the task's metric on labels may fall below the live release's: 0.01 is one point."""

    @model_validator(mode="after")
    def _name_own_models(self) -> Self:
        if isinstance(self.variant, dict) and (others := self.variant.keys() - set(self.models)):
            raise ValueError(f"`variant` names {', '.join(sorted(others))}; add that to this `models` too")
        return self

    @property
    def regression_gates(self) -> list[str]:
        """The names of the gates that are set and compare with an earlier release."""
        gates = ("max_slowdown", "max_snr_drop_db", "max_task_drop")
        return [gate for gate in gates if getattr(self, gate) is not None]

    def variant_of(self, model: str) -> str | None:
        return self.variant if isinstance(self.variant, str) else self.variant.get(model)

    def latency_limit(self, target: str) -> float | None:
        limit = self.max_latency_ms
        return limit.get(target) if isinstance(limit, dict) else limit

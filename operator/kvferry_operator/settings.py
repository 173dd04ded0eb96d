"""What `kvferry operator` is told. This module stays light, since the command line imports it to build its flags."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from kvferry_protocol.settings import Settings


class OperatorSettings(Settings):
    image: str = Field(min_length=1, description="The kvferry image for services that name none.")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = Field(
        "IfNotPresent", description="When nodes pull the image, for services that do not say."
    )
    service_pull_secrets: list[str] = Field(
        [], description="Image pull Secrets, in each service's own namespace, for services that name none."
    )
    hub_endpoint: str | None = Field(
        None, pattern=r"^https?://\S+$", description="A mirror of the Hugging Face hub, for the operator and all pods."
    )
    namespace: str | None = Field(None, description="The one namespace to watch. Default: all of them.")
    watch_timeout: int = Field(
        120, ge=1, description="Seconds after which a watch is opened anew, which bounds how long a stalled one lasts."
    )
    health_port: int | None = Field(None, ge=1, le=65535, description="A port on which to serve /healthz to probes.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least level to log.")

"""What status says of rollouts."""

from __future__ import annotations

from typing import Literal

from pydantic import ConfigDict, Field

from kvferry_operator.spec import Part

Phase = Literal["Complete", "Waiting", "Progressing", "Returning", "Failed"]


class RolloutStatus(Part):
    model_config = ConfigDict(validate_by_name=True)

    phase: Phase = Field(description="Complete, Waiting (for the hub), Progressing, Returning or Failed.")
    message: str = Field(description="What is being done, or why it failed.")
    revision: str | None = Field(None, description="Names the pod templates that were last rolled out in full.")
    target_revision: str | None = Field(None, description="Names the pod templates that are being rolled out.")
    model_commit: str | None = Field(None, description="The hub commit that the pods of that last revision load.")

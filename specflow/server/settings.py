"""The plug-in's settings, which are environment variables such as SPECFLOW_RECORD_DAYS."""

import os
from pathlib import Path

from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from specflow.base.errors import UserError


class PluginSettings(BaseModel):
    token: str | None = Field(default=None, repr=False)  # without one, there are no routes
    record: Path | None = None  # the folder to record requests in
    record_share: float = Field(default=1, gt=0, le=1)  # of the requests
    record_gb: PositiveFloat = 2  # of all the files in that folder
    record_days: PositiveFloat = 7


def read_settings() -> PluginSettings:
    variables = {name: f"SPECFLOW_{name.upper()}" for name in PluginSettings.model_fields}
    values = {name: os.environ.get(variable, "").strip() for name, variable in variables.items()}
    try:
        return PluginSettings.model_validate({name: text for name, text in values.items() if text})
    except ValidationError as errors:
        error = errors.errors()[0]
        raise UserError(f"{variables[str(error['loc'][0])]}: {error['msg']}.") from None

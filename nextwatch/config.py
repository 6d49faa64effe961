"""All settings. Arguments win over the environment (`NEXTWATCH_JOIN__WINDOW=10m`), which wins over the defaults."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from nextwatch.core.buckets import is_url
from nextwatch.core.errors import ConfigError
from nextwatch.core.settings import Duration, Settings
from nextwatch.index_updater.settings import IndexSettings
from nextwatch.models.settings import RankerSettings, RetrievalSettings
from nextwatch.options import Feed
from nextwatch.stream.settings import HidingSettings, StreamSettings


class CheckpointSettings(Settings):
    every: Duration = 60
    keep: int = Field(2, ge=2)


class PublishSettings(Settings):
    every: Duration = 0.5


class StorageSettings(Settings):
    remote: str | None = None
    lease: Duration = Field(20, ge=1)

    @field_validator("remote")
    @classmethod
    def _is_a_bucket(cls, url: str | None) -> str | None:
        if url and not is_url(url):
            raise ValueError("write s3://bucket/prefix, gs://bucket/prefix or az://container/prefix")
        return url or None


class RanksSettings(Settings):
    merge_every: int = Field(32768, ge=1, le=65536)
    timeout: Duration = Field(600, gt=0)


class ServingSettings(HidingSettings):
    candidates: int = Field(200, ge=1, le=10_000)
    exploration: float = Field(1, ge=0, le=10)
    token: SecretStr | None = Field(None, exclude=True, min_length=1)


class MetricsSettings(Settings):
    host: str = "127.0.0.1"
    port: int = Field(9464, ge=0, le=65535)


class EvaluateSettings(Settings):
    warm_up: float = Field(0.5, ge=0, lt=1)
    step: Duration = Field(300, ge=1)
    lists: int | None = Field(None, ge=0)


class LogSettings(Settings):
    json_lines: bool = False


class Config(BaseSettings, StreamSettings):
    """The settings of the trainer and of servers, as one immutable object with a field for each table of the TOML."""

    model_config = SettingsConfigDict(env_prefix="NEXTWATCH_", env_nested_delimiter="__")

    threads: int | None = Field(None, ge=1)
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$", exclude=True)  # Servers do not take it over.
    drop_features: list[str] = Field([], exclude=True)
    ranks: RanksSettings = RanksSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    ranker: RankerSettings = RankerSettings()
    index: IndexSettings = IndexSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    publish: PublishSettings = PublishSettings()
    storage: StorageSettings = Field(StorageSettings(), exclude=True)  # A model does not say where it is kept.
    serving: ServingSettings = ServingSettings()
    feeds: dict[str, Feed] = Field({})
    metrics: MetricsSettings = MetricsSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    log: LogSettings = LogSettings()

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError("; ".join(map(_explain, error.errors()))) from None
        except SettingsError as error:
            raise ConfigError(str(error)) from None

    @classmethod
    def load(cls, path: str | Path | None = None, assignments: Sequence[str] = (), **settings: Any) -> Config:
        """From a TOML file, then `KEY=VALUE` assignments, then `settings`; the later wins."""
        merged = read_settings(Path(path)) if path else {}
        for assignment in assignments:
            merged = merge(merged, _parse_assignment(assignment))
        return cls(**merge(merged, settings))

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> Config:
        """The settings that a model directory holds. The environment is ignored."""
        return cls(_env_prefix="\0", **settings)


def _explain(error: Any) -> str:
    # The offending value is left out: it may be a password.
    reason = "there is no such setting" if error["type"] == "extra_forbidden" else error["msg"]
    return f"{'.'.join(map(str, error['loc']))}: {reason.removeprefix('Value error, ')}"


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse_assignment(assignment: str) -> dict[str, Any]:
    key, equals, value = assignment.partition("=")
    if equals:
        # A shell eats the quotes of window="5m", so what is no TOML value is taken as text.
        for text in (value, f"'''{value}'''"):
            try:
                return tomllib.loads(f"{key} = {text}")
            except tomllib.TOMLDecodeError:
                continue
    raise ConfigError(f"--set {key}: write KEY=VALUE, such as join.window=10m")


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if both_tables else value
    return merged

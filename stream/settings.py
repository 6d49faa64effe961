"""The settings of the stream."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, ConfigDict, Field, SecretStr, model_validator
from pydantic_settings import NoDecode

from nextwatch.core.settings import Duration, Settings


def _names(value: Any) -> Any:
    """One name stands for a list of one. The environment gives a list as JSON."""
    if isinstance(value, str):
        return json.loads(value) if re.match(r'\s*\[\s*["\]]', value) else [value]
    return value


Weight = Annotated[float, Field(ge=0, le=1000)]
Names = Annotated[list[str], NoDecode, BeforeValidator(_names)]

WATCH_OUTCOMES = ("watch", "watch_seconds")  # Any other objective is an action.
MAX_ACTIONS = 32  # An event holds them as bits.
MAX_WORTH = 1e9
MAX_DIMENSION = 4096  # of a vector


def _with_watch_time(objectives: dict[str, float]) -> dict[str, float]:
    if len(objectives.keys() - WATCH_OUTCOMES) > MAX_ACTIONS:
        raise ValueError(f"there may be at most {MAX_ACTIONS} actions")
    if any(not name or name != name.strip() for name in objectives):
        raise ValueError("an action's name cannot be empty, or begin or end with a space")
    return {"watch_seconds": 1.0} | objectives


Worth = Annotated[float, Field(ge=-MAX_WORTH, le=MAX_WORTH)]  # in seconds of watch time
Objectives = Annotated[dict[str, Worth], AfterValidator(_with_watch_time)]


class JoinSettings(Settings):
    """How impressions are joined with their watches. Durations are in seconds."""

    window: Duration = Field(300, gt=0)
    horizon: Duration = 3600
    lateness: Duration = 86400
    pause: Duration = 30
    disk: ByteSize = ByteSize(32 * 2**30)

    @property
    def allowed_lateness(self) -> float:
        """Unless `lateness` is given, it does not cut a longer horizon short."""
        return self.lateness if "lateness" in self.model_fields_set else max(self.lateness, self.window + self.horizon)


class SamplingSettings(Settings):
    """Which impressions become training samples, and with what weight."""

    conflict: Literal["keep_positive", "drop_both"] = "keep_positive"
    negative_ratio: float | None = Field(None, gt=0)
    user_negative_ratio: float = Field(float("inf"), gt=0)
    idle_user_keep: float = Field(1, ge=0, le=1)
    watching_users_only: bool = False
    max_per_user: int | None = Field(None, gt=0)
    user_window: Duration = Field(86400, gt=0)
    abnormal_activity: float = Field(30, gt=1)
    scene_weights: dict[str, Weight] = {}
    action_weights: dict[str, Weight] = {}


class HidingSettings(Settings):
    """The part of the `serving` table that the trainer acts on."""

    hide_after: Names = ["dislike", "not_interested", "hide", "report"]


class MemorySettings(Settings):
    """Budgets in bytes. Memory is taken as it is needed."""

    join: ByteSize = ByteSize(2 * 2**30)
    users: ByteSize = ByteSize(2 * 2**30)
    items: ByteSize = ByteSize(6 * 2**30)
    embeddings: ByteSize = ByteSize(8 * 2**30)


class FeatureSettings(Settings):
    kind: Literal["category", "list", "number", "text", "vector"]
    owner: Literal["user", "item", "context"]
    dimension: int | None = Field(None, ge=2, le=MAX_DIMENSION)

    @model_validator(mode="after")
    def _check_dimension(self) -> Self:
        if self.dimension and self.kind != "vector":
            raise ValueError("only a vector has a dimension")
        return self


class InputSettings(Settings):
    """How text is decoded and parsed, and the limits past which an event or a whole input is refused."""

    encoding: str = "utf-8-sig"
    date_order: Literal["dmy", "mdy"] | None = None
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    max_event_size: ByteSize = ByteSize(2**20)
    max_watch_time: Duration = 86400
    max_clock_lead: Duration = 3600
    max_bad_share: float = Field(0.95, gt=0, le=1)
    dead_letter_size: ByteSize = ByteSize(64 * 2**20)


class SourceSettings(Settings):
    """One `[sources.NAME]` table: where its events are, and the rules that map them to the event schema."""

    topic: Names = []
    files: Names = []
    map: dict[str, str] = {}
    where: str | None = None
    explode: Names = []
    format: Literal["json", "csv", "tsv", "parquet", "avro", "protobuf"] | None = None
    columns: Names = []
    schema_file: Path | None = None
    message_type: str | None = None
    key_format: Literal["text", "integer"] | None = None
    separator: str | None = Field(None, pattern=r'^[^"\r\n]+$')
    catalogue: bool = False


class OAuthSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # `--set` takes a secret of digits for a number.

    token_url: str | None = Field(None, pattern="^https?://")
    client_id: str | None = None
    client_secret: SecretStr | None = None
    scope: str | None = None
    token_file: Path | None = None
    extensions: dict[str, str] = {}


class RegistryLoginSettings(Settings):
    """The login to the schema registry, and the files for its TLS."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    username: str | None = None
    password: SecretStr | None = None
    oauth: OAuthSettings = OAuthSettings()
    cafile: Path | None = None
    certfile: Path | None = None
    keyfile: Path | None = None
    key_password: SecretStr | None = None


class KafkaSettings(Settings):
    brokers: Names = []
    group: str = "nextwatch"
    skip_lost: bool = False
    options: dict[str, Any] = Field({}, exclude=True, repr=False)  # They may hold secrets.
    oauth: OAuthSettings = Field(OAuthSettings(), exclude=True, repr=False)
    schema_registry: Names = Field([], exclude=True, repr=False)  # A URL may hold a password.
    schema_registry_login: RegistryLoginSettings = Field(RegistryLoginSettings(), exclude=True, repr=False)


class StreamSettings(Settings):
    seed: int = Field(0, ge=0, lt=2**62)
    history: int = Field(30, ge=1, le=200)
    title_words: int = Field(12, ge=0, le=64)
    map: dict[str, str] = {}
    objectives: Objectives = {}
    serving: HidingSettings = HidingSettings()
    join: JoinSettings = JoinSettings()
    sampling: SamplingSettings = SamplingSettings()
    memory: MemorySettings = MemorySettings()
    input: InputSettings = InputSettings()
    kafka: KafkaSettings = KafkaSettings()
    features: dict[str, FeatureSettings] = {}
    sources: dict[str, SourceSettings] = {}

    @property
    def actions(self) -> list[str]:
        """The actions whose probability the ranker learns."""
        return sorted(self.objectives.keys() - WATCH_OUTCOMES)

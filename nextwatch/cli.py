"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nextwatch import console
from nextwatch.core.errors import ConfigError, NextwatchError

if TYPE_CHECKING:
    from nextwatch.config import Config
    from nextwatch.core.team import Team

app = typer.Typer(
    help="A streaming trainer for YouTube-style recommenders.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Logs = Annotated[list[str] | None, typer.Argument(metavar="LOG...", help="Files, folders or globs.")]
Model = Annotated[Path, typer.Option("--model", "-m", metavar="DIR", help="The model directory.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE.toml", help="Settings.")]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, as in TOML.")]
Maps = Annotated[list[str] | None, typer.Option("--map", metavar="FIELD=SQL", help="Where a field comes from.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Items = Annotated[list[str] | None, typer.Option("--items", metavar="FILE", help="A table of item attributes.")]
Users = Annotated[list[str] | None, typer.Option("--users", metavar="FILE", help="A table of user attributes.")]
Brokers = Annotated[list[str] | None, typer.Option("--brokers", metavar="HOST:PORT", help="Kafka brokers.")]
Topics = Annotated[list[str] | None, typer.Option("--topic", metavar="TOPIC", help="A topic; may be repeated.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]


def _configure(
    file: Path | None, sets: list[str] | None, maps: list[str] | None = None, brokers: list[str] | None = None
) -> "Config":
    from nextwatch.config import Config

    pairs = [entry.partition("=") for entry in maps or []]
    if wrong := [field for field, _, sql in pairs if not sql.strip()]:
        raise ConfigError(f"--map {wrong[0]}: write FIELD=EXPRESSION, such as item_id=video_id")
    given: dict[str, Any] = {"map": {field.strip(): sql for field, _, sql in pairs}}
    config = Config.load(file, sets or [], **given, **({"kafka": {"brokers": brokers}} if brokers else {}))
    if config.threads:  # The libraries read these when they are imported.
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), str(config.threads)))
    console.log_to_stderr(config.log.json_lines)
    return config


def _with_json_logs(as_json: bool, sets: list[str] | None) -> list[str]:
    """For a command that runs until it is stopped, `--json` also means its logs."""
    return [*(["log.json_lines=true"] if as_json else []), *(sets or [])]


@contextlib.contextmanager
def _team(config: "Config") -> Iterator["Team"]:
    """Of the ranks that torchrun has started, only the leader prints results and progress."""
    from nextwatch.distributed.torchrun import team_of

    with team_of(config) as team, contextlib.nullcontext() if team.leads else console.only_warnings(team.rank):
        yield team


@app.command()
def demo(config: ConfigFile = None, sets: Sets = None, as_json: Json = False) -> None:
    """Run the whole loop on a simulated stream."""
    settings = _configure(config, sets)
    from nextwatch.simulation import demo

    if as_json:
        console.print_rows([{"step": caption, "items": rows.to_dicts()} for caption, rows in demo.run(settings)], True)
    else:
        for caption, rows in demo.run(settings):
            demo.show(caption, rows)


@app.command()
def run(
    model: Model,
    more_topics: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    brokers: Brokers = None,
    topics: Topics = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="earliest|latest|TIME", help="Where a new topic begins.")
    ] = None,
    until_caught_up: Annotated[bool, typer.Option("--until-caught-up", help="Stop when nothing is left.")] = False,
    config: ConfigFile = None,
    sets: Sets = None,
    maps: Maps = None,
    as_json: Json = False,
) -> None:
    """Train from Kafka until stopped."""
    stop = console.stop_on_signal()
    settings = _configure(config, _with_json_logs(as_json, sets), maps, brokers)
    from nextwatch.training.daemon import Daemon, parse_start
    from nextwatch.training.trainer import Trainer

    begin = parse_start(start, settings)
    with _team(settings) as team:
        with Trainer(settings, model, team) as trainer:
            Daemon(trainer, [*(topics or []), *(more_topics or [])], begin).run(stop, until_caught_up)
        console.print_facts(trainer.status() if as_json else trainer.counts(), as_json)


@app.command()
def replay(
    model: Model,
    logs: Logs = None,
    items: Items = None,
    users: Users = None,
    config: ConfigFile = None,
    sets: Sets = None,
    maps: Maps = None,
    as_json: Json = False,
) -> None:
    """Train from log files, going on from the model in DIR if there is one."""
    settings = _configure(config, sets, maps)
    from nextwatch.training.trainer import Trainer

    with _team(settings) as team:
        with Trainer(settings, model, team) as trainer, console.progress_bar("Training", team.leads) as advance:
            before, stop = trainer.pipeline.event_counts.counts(), None

            def go_on(done: int, total: int) -> bool:
                nonlocal stop
                stop = stop or console.stop_on_signal()  # Until training begins there is nothing to save.
                advance(done, total)
                return not stop.is_set()

            finished = trainer.replay(logs or [], items or [], users or [], go_on)
        status = trainer.status() if as_json else trainer.counts()
        console.print_facts(status | {name: status[name] - count for name, count in before.items()}, as_json)
    if not finished:
        raise NextwatchError("stopped before the end; the same command goes on from here")


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def launch(words: Annotated[list[str], typer.Argument(metavar="[TORCHRUN OPTIONS] run|replay ...")]) -> None:
    """Start several ranks of run or replay, such as: launch --nproc-per-node 4 run -m DIR ..."""
    from nextwatch.distributed.launch import launch

    raise typer.Exit(launch(words))


@app.command()
def recommend(
    users: Annotated[list[str], typer.Argument(metavar="USER...")],
    model: Model,
    k: Annotated[int, typer.Option("-k", min=1, help="Items for each user.")] = 10,
    include_watched: Annotated[bool, typer.Option("--include-watched", help="Allow what was just watched.")] = False,
    config: ConfigFile = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Print recommendations from the newest published model."""
    settings = _configure(config, sets)
    from nextwatch.serving.recommender import Recommender

    rows = Recommender.open(model, settings).recommend(users, k, include_watched=include_watched)
    console.print_rows(rows.to_dicts(), as_json)


@app.command()
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="Any but loopback needs serving.token, or --no-token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    no_token: Annotated[bool, typer.Option("--no-token", help="Answer anyone who can reach the port.")] = False,
    config: ConfigFile = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Answer over HTTP, following the trainer."""
    stop = console.stop_on_signal()
    settings = _configure(config, _with_json_logs(as_json, sets))
    from nextwatch.serving.http.main import serve

    serve(model, settings, host, port, no_token, stop)


@app.command()
def rollback(
    model: Model,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Default: one step back.")] = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="Take the trainer back to those weights too.")] = False,
    release: Annotated[bool, typer.Option("--release", help="Let servers follow the trainer again.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Only show the weights that are kept.")] = False,
    config: ConfigFile = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Pin servers to earlier weights. Histories and withdrawals stay live."""
    _configure(config, sets)
    from nextwatch.storage.directory import ModelDirectory
    from nextwatch.storage.kept import kept_weights, roll_back
    from nextwatch.storage.status import read_status

    directory = ModelDirectory(model)
    if not directory.checkpoints.folder.is_dir() and not directory.weights.folder.is_dir():
        raise NextwatchError(f"{directory.path} holds no model")
    if listing:
        console.print_rows([kept.facts() for kept in kept_weights(directory)], as_json)
        return
    facts = roll_back(directory, to, trainer).facts() if trainer or to is not None or not release else {}
    if release:
        directory.pin.clear()
    held = read_status(directory)["alerts"].get("held_back") if release and not trainer else None
    console.print_facts(facts | {"pinned": directory.pin.get()} | ({"held_back": held} if held else {}), as_json)


@app.command()
def status(model: Model, config: ConfigFile = None, sets: Sets = None, as_json: Json = False) -> None:
    """Show how the trainer of a model is doing, or what it left."""
    _configure(config, sets)
    from nextwatch.storage.directory import ModelDirectory
    from nextwatch.storage.status import read_status

    console.print_status(read_status(ModelDirectory(model)), as_json)


@app.command()
def evaluate(
    logs: Logs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="Write a report.")] = None,
    items: Items = None,
    users: Users = None,
    config: ConfigFile = None,
    sets: Sets = None,
    maps: Maps = None,
    as_json: Json = False,
) -> None:
    """Test, then train, on log files: the online model against slower ones and against trending."""
    settings = _configure(config, sets, maps)
    if output and not (output.suffix.lower() in (".html", ".htm") and output.parent.is_dir()):
        raise ConfigError(f"{output}: the report's name must end in .html, and its folder must exist")
    from nextwatch.evaluation.evaluation import evaluate
    from nextwatch.stream.sources.files.replay import Replay, find_logs

    files = find_logs(settings, logs or [], items or [], users or [])
    with Replay(settings, files) as events, console.progress_bar("Evaluating") as advance:
        results = evaluate(settings, events, advance)
    if output:
        from nextwatch.evaluation.report import write_report

        write_report(results, output)
    if as_json:
        console.print_facts(results, True)
    else:
        console.print_rows([{"model": name} | figures for name, figures in results["models"].items()], False)
        for name, rows in results["calibration"].items():
            if len(rows) > 1:
                print()
                console.print_rows([{name: row.pop("group")} | row for row in rows], False)


@app.command()
def samples(
    output: Output,
    logs: Logs = None,
    items: Items = None,
    users: Users = None,
    brokers: Brokers = None,
    topics: Topics = None,
    config: ConfigFile = None,
    sets: Sets = None,
    maps: Maps = None,
    as_json: Json = False,
) -> None:
    """Write the ranker's samples, from log files or from all that topics hold. Trains nothing."""
    settings = _configure(config, sets, maps, brokers)
    from nextwatch.export import write_samples

    if (brokers or topics) and (logs or items or users):
        raise ConfigError("give either files or topics, not both")
    topics = (topics or []) if brokers or topics else None
    console.print_facts(write_samples(settings, output, logs or [], items or [], users or [], topics), as_json)


@app.command()
def produce(
    topic: Annotated[str, typer.Option("--topic", help="The topic to send to.")],
    logs: Logs = None,
    brokers: Brokers = None,
    speed: Annotated[float | None, typer.Option(min=1e-6, help="Times real time. Default: at full speed.")] = None,
    items: Items = None,
    users: Users = None,
    config: ConfigFile = None,
    sets: Sets = None,
    maps: Maps = None,
    as_json: Json = False,
) -> None:
    """Send log files to Kafka in time order, keyed by user."""
    settings = _configure(config, sets, maps, brokers)
    from nextwatch.stream.sources.files.replay import Replay, find_logs
    from nextwatch.stream.sources.kafka.produce import produce

    with Replay(settings, find_logs(settings, logs or [], items or [], users or [])) as events:
        console.print_facts(produce(events, settings.kafka, topic, speed), as_json)


@app.command()
def simulate(
    output: Output,
    events: Annotated[int, typer.Option(min=1)] = 100_000,
    users: Annotated[int | None, typer.Option(min=1, help="Default: one for 50 events.")] = None,
    items: Annotated[int | None, typer.Option(min=1, help="Default: one for 100 events.")] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    config: ConfigFile = None,
    sets: Sets = None,
    as_json: Json = False,
) -> None:
    """Write a day of a made-up video site."""
    settings = _configure(config, sets)
    from nextwatch.export import write_frames
    from nextwatch.simulation.site import Site

    site = Site(users or max(events // 50, 5), items or max(events // 100, 8), settings.seed if seed is None else seed)
    console.print_facts({"events": write_frames(site.events(events), output), "file": str(output)}, as_json)


def main() -> None:
    # Unless a command has its own way to stop, SIGTERM unwinds it as Ctrl-C does, so no half-written file is left.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="nextwatch")
    except (NextwatchError, OSError) as error:
        print("nextwatch:", "\n".join(map(console.printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)

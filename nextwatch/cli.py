"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import atexit
import contextlib
import gc
import importlib.metadata
import inspect
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from pydantic.fields import FieldInfo

import nextwatch
from nextwatch import console
from nextwatch.core.allocator import keep_large_blocks_off_the_heap
from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.options import RecommendOptions, Values

app = typer.Typer(
    help="A streaming trainer for YouTube-style recommenders.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Logs = Annotated[list[str] | None, typer.Argument(metavar="LOG...", help="Files, folders or globs, also in a bucket.")]
Model = Annotated[
    str, typer.Option("--model", "-m", metavar="DIR", help="The model directory or, to read it, its copy in a bucket.")
]
Sets = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, as in TOML.")]
Maps = Annotated[list[str] | None, typer.Option("--map", metavar="FIELD=SQL", help="Where a field comes from.")]
Items = Annotated[list[str] | None, typer.Option("--items", metavar="FILE", help="A table of item attributes.")]
Users = Annotated[list[str] | None, typer.Option("--users", metavar="FILE", help="A table of user attributes.")]
Brokers = Annotated[list[str] | None, typer.Option("--brokers", metavar="HOST:PORT", help="Kafka brokers.")]
Topics = Annotated[list[str] | None, typer.Option("--topic", metavar="TOPIC", help="A topic; may be repeated.")]
Start = Annotated[str | None, typer.Option("--from", metavar="earliest|latest|TIME", help="Where a new topic begins.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")]


def _print_version(asked: bool) -> None:
    if asked:
        print("nextwatch", importlib.metadata.version("nextwatch"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


class Common(NamedTuple):
    """The options that all commands share."""

    config: Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE.toml", help="Settings.")] = None
    sets: Sets = None
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False

    def configure(self, maps: Maps = None, brokers: Brokers = None, service: bool = False) -> nextwatch.Config:
        """Load the settings, and set up threads and logs. A `service` runs until stopped; `--json` covers its logs."""
        pairs = [entry.partition("=") for entry in maps or []]
        if wrong := [field for field, _, sql in pairs if not sql.strip()]:
            raise ConfigError(f"--map {wrong[0]}: write FIELD=EXPRESSION, such as item_id=video_id")
        given: dict[str, Any] = {"map": {field.strip(): sql for field, _, sql in pairs}}
        given |= {"kafka": {"brokers": brokers}} if brokers else {}
        sets = [*(["log.json_lines=true"] if service and self.as_json else []), *(self.sets or [])]
        config = nextwatch.Config.load(self.config, sets, **given)
        if config.threads:  # The libraries read these when they are imported.
            os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), str(config.threads)))
        console.log_to_stderr(config.log.json_lines)
        return config


def command(function: Callable[..., None]) -> None:
    """Register a command that has the `Common` options after its own. It gets them as its first argument.

    If it takes `**options`, those are the options of `recommend`.
    """

    def call(**given: Any) -> None:
        function(Common(*map(given.pop, Common._fields)), **given)

    (_, *own), shared = (inspect.signature(one).parameters.values() for one in (function, Common))
    if own and own[-1].kind is inspect.Parameter.VAR_KEYWORD:
        own[-1:] = [_flag(name, field) for name, field in RecommendOptions.model_fields.items()]
    vars(call)["__signature__"] = inspect.Signature([*own, *shared])  # Typer reads the options from this.
    app.command(function.__name__, help=function.__doc__)(call)


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """A list of values is a flag that may be repeated, and anything nested is JSON."""
    flag, kind = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}", field.annotation
    annotation: Any
    if kind == bool | None:
        annotation = Annotated[bool | None, typer.Option(f"{flag}/--no-{flag[2:]}", help=field.description)]
    elif kind == int | None:
        annotation = Annotated[int | None, typer.Option(flag, min=1, help=field.description)]
    elif kind in (str | None, Any):
        annotation = Annotated[str | None, typer.Option(flag, help=field.description)]
    elif kind in (list[str], list[Any], Values | None):
        annotation = Annotated[list[str] | None, typer.Option(flag, help=f"{field.description} May be repeated.")]
    else:
        annotation = Annotated[Any, typer.Option(flag, parser=_json, metavar="JSON", help=field.description)]
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"it cannot be read as JSON: {error}") from None


def _wants_topics(kafka: list[str] | None, files: list[str] | None) -> bool:
    if kafka and files:
        raise ConfigError("give either files or topics, not both")
    return bool(kafka)


@command
def demo(common: Common) -> None:
    """Run the whole loop on a simulated stream."""
    settings = common.configure()
    from nextwatch.simulation import demo

    if common.as_json:
        console.print_rows([{"step": caption, "items": rows.to_dicts()} for caption, rows in demo.run(settings)], True)
    else:
        for caption, rows in demo.run(settings):
            demo.show(caption, rows)


@command
def run(
    common: Common,
    model: Model,
    more_topics: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    brokers: Brokers = None,
    topics: Topics = None,
    start: Start = None,
    until_caught_up: Annotated[bool, typer.Option("--until-caught-up", help="Stop when nothing is left.")] = False,
    maps: Maps = None,
) -> None:
    """Train from Kafka until stopped."""
    stop = console.stop_on_signal()
    settings = common.configure(maps, brokers, service=True)
    from nextwatch.distributed.torchrun import team_of
    from nextwatch.training.daemon import Daemon, parse_start

    keep_large_blocks_off_the_heap()
    begin = parse_start(start, settings)
    with team_of(settings) as team:
        with nextwatch.Trainer(settings, model, team) as trainer:
            Daemon(trainer, [*(topics or []), *(more_topics or [])], begin).run(stop, until_caught_up)
        console.print_facts(trainer.status() if common.as_json else trainer.counts(), common.as_json)


@command
def replay(
    common: Common, model: Model, logs: Logs = None, items: Items = None, users: Users = None, maps: Maps = None
) -> None:
    """Train from log files, going on from the model in DIR if there is one."""
    settings = common.configure(maps)
    from nextwatch.distributed.torchrun import team_of

    with team_of(settings) as team:
        trainer = nextwatch.Trainer(settings, model, team)
        with trainer, console.progress_bar("Training", team.leads) as advance:
            before, stop = trainer.pipeline.event_counts.counts(), None

            def on_progress(done: int, total: int) -> bool:
                nonlocal stop
                stop = stop or console.stop_on_signal()  # Until training begins there is nothing to save.
                advance(done, total)
                return not stop.is_set()

            finished = trainer.replay(logs or [], items or [], users or [], on_progress)
        status = trainer.status() if common.as_json else trainer.counts()
        console.print_facts(status | {name: status[name] - count for name, count in before.items()}, common.as_json)
    if not finished:
        raise NextwatchError("stopped before the end; the same command goes on from here")


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def launch(words: Annotated[list[str], typer.Argument(metavar="[TORCHRUN OPTIONS] run|replay ...")]) -> None:
    """Start several ranks of run or replay, such as: launch --nproc-per-node 4 run -m DIR ..."""
    from nextwatch.distributed.launch import launch

    raise typer.Exit(launch(words))


@command
def recommend(
    common: Common, users: Annotated[list[str], typer.Argument(metavar="USER...")], model: Model, **options: Any
) -> None:
    """Print recommendations from the newest published model."""
    settings = common.configure()
    RecommendOptions.read(options)  # before the model is loaded, which takes a while
    rows = nextwatch.Recommender.open(model, settings).recommend(users, **options)
    console.print_rows(rows.to_dicts(), common.as_json)


@command
def export(common: Common, model: Model, output: Output) -> None:
    """Write each available item's id, vector and attributes to a Parquet file."""
    settings = common.configure()
    if not (output.suffix.lower() == ".parquet" and output.parent.is_dir()):
        raise ConfigError(f"{output}: the name must end in .parquet, and its folder must exist")
    from nextwatch.export import write_frames

    recommender = nextwatch.Recommender.open(model, settings)
    count = write_frames([recommender.item_vectors()], output)
    console.print_facts({"items": count, "version": recommender.version, "file": str(output)}, common.as_json)


@command
def serve(
    common: Common,
    model: Model,
    host: Annotated[str, typer.Option(help="Any but loopback needs serving.token, or --no-token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    no_token: Annotated[bool, typer.Option("--no-token", help="Answer anyone who can reach the port.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, max=1024, help="Default: one for each core.")] = None,
) -> None:
    """Answer over HTTP, following the trainer."""
    stop = console.stop_on_signal()
    settings = common.configure(service=True)
    from nextwatch.serving.http.main import serve

    serve(model, settings, host, port, no_token, stop, workers)


@command
def rollback(
    common: Common,
    model: Model,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Default: one step back.")] = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="Take the trainer back to those weights too.")] = False,
    release: Annotated[bool, typer.Option("--release", help="Let servers follow the trainer again.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Only show the weights that are kept.")] = False,
) -> None:
    """Pin servers to earlier weights. Histories and withdrawals stay live."""
    common.configure()
    from nextwatch.storage.kept import kept_weights, roll_back
    from nextwatch.storage.opening import open_model
    from nextwatch.storage.status import read_status

    directory = open_model(model)
    if not (directory.checkpoints.numbers() or directory.weights.numbers()):
        raise NextwatchError(f"{directory.location} holds no model")
    if listing:
        console.print_rows([kept.facts() for kept in kept_weights(directory)], common.as_json)
        return
    facts = roll_back(directory, to, trainer).facts() if trainer or to is not None or not release else {}
    if release:
        directory.pin.clear()
    facts["pinned"] = directory.pin.get()
    held = read_status(directory)["alerts"].get("held_back") if release and not trainer else None
    console.print_facts(facts | ({"held_back": held} if held else {}), common.as_json)


@command
def status(common: Common, model: Model) -> None:
    """Show how the trainer of a model is doing, or what it left."""
    common.configure()
    from nextwatch.storage.opening import open_model
    from nextwatch.storage.status import read_status

    console.print_status(read_status(open_model(model)), common.as_json)


@command
def evaluate(
    common: Common,
    logs: Logs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="Write a report.")] = None,
    against: Annotated[Path | None, typer.Option(metavar="OTHER.toml", help="Settings to compare with.")] = None,
    items: Items = None,
    users: Users = None,
    maps: Maps = None,
) -> None:
    """Test, then train, on log files: the online model against slower ones, trending, and your present system."""
    settings = common.configure(maps)
    if output and not (output.suffix.lower() in (".html", ".htm") and output.parent.is_dir()):
        raise ConfigError(f"{output}: the report's name must end in .html, and its folder must exist")
    from nextwatch.evaluation.against import load_against
    from nextwatch.evaluation.results import Run, evaluate
    from nextwatch.evaluation.tables import print_results
    from nextwatch.stream.sources.files.replay import Replay, find_logs

    with contextlib.ExitStack() as stack:
        runs = []
        for config in [settings, *([load_against(against, settings, common.sets or [])] if against else [])]:
            files = find_logs(config, logs or [], items or [], users or [])
            runs.append(Run(config, stack.enter_context(Replay(config, files))))
        results = evaluate(stack.enter_context(console.progress_bar("Evaluating")), *runs)
    if output:
        from nextwatch.evaluation.report import write_report

        write_report(results, output)
    if common.as_json:
        console.print_facts(results, True)
    else:
        print_results(results)


@command
def preview(
    common: Common,
    logs: Logs = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many events to show of each.")] = 10,
    items: Items = None,
    users: Users = None,
    brokers: Brokers = None,
    topics: Topics = None,
    maps: Maps = None,
) -> None:
    """Show the first events of files or topics as they are understood, with rejections and unused columns."""
    settings = common.configure(maps, brokers)
    from nextwatch.stream.sources.preview import preview_files, preview_topics

    sources = settings.sources.values()
    only_topics = any(one.topic for one in sources) and not (
        logs or items or users or any(one.files for one in sources)
    )
    if _wants_topics(brokers or topics, logs or items or users) or only_topics:
        previews = list(map(vars, preview_topics(settings, topics or [], count)))
    else:
        previews = list(map(vars, preview_files(settings, logs or [], items or [], users or [], count)))
    if common.as_json:
        print(json.dumps(previews))
    else:
        for one in previews:
            console.print_preview(one)
    if any(one["error"] or (one["rejections"] and not one["counts"]["accepted"]) for one in previews):
        raise typer.Exit(1)


@command
def samples(
    common: Common,
    output: Output,
    logs: Logs = None,
    items: Items = None,
    users: Users = None,
    brokers: Brokers = None,
    topics: Topics = None,
    maps: Maps = None,
) -> None:
    """Write the ranker's samples, from log files or from all that topics hold. Trains nothing."""
    settings = common.configure(maps, brokers)
    from nextwatch.export import write_samples

    topics = (topics or []) if _wants_topics(brokers or topics, logs or items or users) else None
    console.print_facts(write_samples(settings, output, logs or [], items or [], users or [], topics), common.as_json)


@command
def produce(
    common: Common,
    topic: Annotated[str, typer.Option("--topic", help="The topic to send to.")],
    logs: Logs = None,
    brokers: Brokers = None,
    speed: Annotated[float | None, typer.Option(min=1e-6, help="Times real time. Default: at full speed.")] = None,
    items: Items = None,
    users: Users = None,
    maps: Maps = None,
) -> None:
    """Send log files to Kafka in time order, keyed by user."""
    settings = common.configure(maps, brokers)
    from nextwatch.stream.sources.files.replay import Replay, find_logs
    from nextwatch.stream.sources.kafka.produce import produce

    with Replay(settings, find_logs(settings, logs or [], items or [], users or [])) as events:
        console.print_facts(produce(events, settings.kafka, topic, speed), common.as_json)


@command
def simulate(
    common: Common,
    output: Output,
    events: Annotated[int, typer.Option(min=1)] = 100_000,
    users: Annotated[int | None, typer.Option(min=1, help="Default: one for 50 events.")] = None,
    items: Annotated[int | None, typer.Option(min=1, help="Default: one for 100 events.")] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
) -> None:
    """Write a day of a made-up video site."""
    settings = common.configure()
    from nextwatch.export import write_frames
    from nextwatch.simulation.site import Site

    site = Site(users or max(events // 50, 5), items or max(events // 100, 8), settings.seed if seed is None else seed)
    console.print_facts({"events": write_frames(site.events(events), output), "file": str(output)}, common.as_json)


def main() -> None:
    # Unless a command has its own way to stop, SIGTERM unwinds it as Ctrl-C does, so no half-written file is left.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    atexit.register(gc.freeze)  # Otherwise the exit takes a second, to collect all that torch and numba have made.
    try:
        app(prog_name="nextwatch")
    except (NextwatchError, OSError) as error:
        print("nextwatch:", "\n".join(map(console.printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)

"""`shardmill serve`: run the pipelines of a file on their schedules."""

import signal
import sys
from collections.abc import Mapping

import click

from shardmill.cli.terminal import print_json, print_lines, print_table
lazy from shardmill.flows import serving
lazy from shardmill.flows.api import get_api_url, get_ui_url
lazy from shardmill.flows.pipelines import PipelineSettings, list_deployments
lazy from shardmill.flows.schema import build_pipelines_schema


@click.command("serve")
@click.argument("file", metavar="PIPELINES.yaml", required=False)
@click.option("--check", is_flag=True, help="Only check the file and its code. Needs no server.")
@click.option("--schema", is_flag=True, help="Only print the JSON Schema of such files.")
@click.option("--local-server", is_flag=True, help="Also start a Prefect server, on 127.0.0.1.")
@click.option(
    "--port", type=click.IntRange(1, 65535), metavar="N", help="That server's port.  [default: 4200]"
)
def command(file: str | None, check: bool, schema: bool, local_server: bool, port: int | None) -> None:
    """Serve pipelines as Prefect deployments.

    Each pipeline gets ingest/NAME, and the same for verify, gc, compact and delete. Relative paths start at
    the file's directory.
    """
    if port and not local_server:
        raise click.UsageError("--port requires --local-server. For another server, set PREFECT_API_URL.")
    if schema:
        print_json(build_pipelines_schema())
        return
    if file is None:
        raise click.UsageError("Missing argument PIPELINES.yaml.")

    if check:
        _print_deployments(serving.validate_pipelines(file))
        return

    # SystemExit unwinds the stack, which stops the local server.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is signal.SIG_DFL:
            signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
    serving.serve_pipelines(file, _print_instructions, (port or 4200) if local_server else None)


def _print_deployments(pipelines: Mapping[str, PipelineSettings]) -> None:
    rows = []
    for name, pipeline in pipelines.items():
        for spec in list_deployments(pipeline):
            triggers = [f"{spec.cron} ({pipeline.timezone})"] if spec.cron else []
            triggers += (f"after {upstream}" for upstream in pipeline.after if spec.flow_name == "ingest")
            rows.append([f"{spec.flow_name}/{name}", ", ".join(triggers) or "on demand"])
    print_table(("deployment", "schedule"), rows)


def _print_instructions(pipelines: Mapping[str, PipelineSettings]) -> None:
    _print_deployments(pipelines)
    print_lines(
        "",
        f"Serving until Ctrl-C. Watch the runs at {get_ui_url()}, or start one from another terminal:",
        f"  export PREFECT_API_URL={get_api_url()}",
        f"  prefect deployment run 'ingest/{next(iter(pipelines))}' --watch",
    )
    sys.stdout.flush()

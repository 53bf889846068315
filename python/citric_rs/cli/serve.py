"""`citric serve`: the server."""

from ipaddress import ip_address
from pathlib import Path
from typing import BinaryIO

import click

from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, byte_count, model_options
from citric_rs.support import text_files


@click.command(short_help="Serve OpenAI's and Anthropic's APIs, and a chat page.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_options
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes a free one.",
)
@click.option(
    "--api-key", envvar="CITRIC_API_KEY", show_envvar=True, help="What clients must send."
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="URL",
    help="Let this site's pages call. May be repeated.",
)
@click.option("--model-name", help="What clients see. Default: the model's name or folder.")
@click.option(
    "--chat-template",
    type=click.File("rb"),
    help="A Jinja file to use in place of the model's.",
)
@click.option("--max-body", type=byte_count, default="4MiB", metavar="SIZE", show_default=True)
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=256,
    metavar="N",
    show_default=True,
    help="Replies that may run or wait.",
)
@click.option(
    "--drain-seconds",
    type=click.IntRange(0),
    default=120,
    metavar="N",
    show_default=True,
    help="The longest wait for replies after SIGTERM.",
)
@click.option(
    "--stall-seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    default=60,
    metavar="N",
    show_default=True,
    help="The longest wait for a client to send or read.",
)
@click.option(
    "--recommended-sampling/--no-recommended-sampling",
    default=True,
    show_default=True,
    help="Fill what a request leaves out from the model's files.",
)
@click.option(
    "--log-requests/--no-log-requests",
    default=True,
    show_default=True,
    help="Write a line for each request, without its text.",
)
def serve(
    choice: ModelChoice,
    name: str | None,
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    model_name: str | None,
    chat_template: BinaryIO | None,
    max_body: int,
    max_requests: int,
    drain_seconds: int,
    stall_seconds: float,
    recommended_sampling: bool,
    log_requests: bool,
) -> None:
    """Serves /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/embeddings,
    /v1/models, /health and /metrics.
    """
    from citric_rs import server
    from citric_rs.server import request_log

    if api_key is not None and not api_key.strip():
        raise click.UsageError("--api-key is empty; give a key, or leave the flag out")
    choice = choice.with_argument(name)
    template = text_files.read(chat_template) if chat_template else None
    if template is not None and not template.strip():
        raise click.UsageError("the file of --chat-template is empty; leave the flag out")
    with server.listen(host, port) as listener, choice.load(chat_template=template) as llm:
        address, port = listener.getsockname()[:2]
        path = Path(choice.model)
        settings = server.Settings(
            model_name=model_name or (path.absolute().name if path.exists() else choice.model),
            api_key=api_key and api_key.strip(),
            origins=[origin.rstrip("/") for origin in origins],
            local_only=ip_address(address).is_loopback,
            max_body_bytes=max_body,
            max_requests=max_requests,
            stall_seconds=stall_seconds,
            recommended_sampling=recommended_sampling,
        )
        if not settings.local_only and api_key is None:
            report.note(
                "[citric] anyone who can reach this machine can use the model; see --api-key"
            )
        app = server.create_app(llm, settings)
        place = f"[{address}]" if ":" in address else address
        report.note(f"[citric] serving {settings.model_name} at http://{place}:{port}")
        if log_requests:
            request_log.show_on_stderr()
        server.run(app, listener, drain_seconds)

"""`citric list`, `pull` and `rm`: the models on this disk."""

import sys

import click

from citric_rs.cli import report
from citric_rs.cli.options import ModelChoice, json_option, model_options


@click.command("list", short_help="List the models on this disk.")
@json_option
def list_command(as_json: bool) -> None:
    """Shows each model that is downloaded or packed, and the room that it takes."""
    from citric_rs.sources import store

    models = store.models()
    if as_json:
        described = [
            {
                "name": model.name,
                "revision": model.revision,
                "download_bytes": model.download_bytes,
                "packed_bytes": model.made_bytes,
                "files": [str(file) for file in (*model.downloads, *model.made)],
            }
            for model in models
        ]
        return report.print_json({"models": described})
    if not models:
        return report.note("[citric] there are no models yet; fetch one with `citric pull MODEL`")
    rows = [("MODEL", "REVISION", "DOWNLOADED", "PACKED")]
    rows += (
        (it.name, (it.revision or "-")[:7], _size(it.download_bytes), _size(it.made_bytes))
        for it in models
    )
    width = max(len(name) for name, *_ in rows)
    for name, revision, downloaded, packed in rows:
        click.echo(f"{name:<{width}}  {revision:<8}  {downloaded:>10}  {packed:>10}")
    if not all(model.downloads for model in models):
        report.note(
            "[citric] those without a download were made from local or changed files, from "
            "adapters, or by `citric bench`. They are made again when needed"
        )


@click.command("pull", short_help="Download and pack a model.")
@click.argument("name", metavar="[MODEL]", required=False)
@model_options
def pull_command(choice: ModelChoice, name: str | None) -> None:
    """Downloads MODEL and packs it, so that its next start is quick and needs no network.

    Give the load options that you will run it with.
    """
    choice = choice.with_argument(name)
    choice.load().close()
    click.echo(f"{choice.model} is ready")


@click.command("rm", short_help="Remove a model's download and packed files.")
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.option("-y", "--yes", is_flag=True, help="Do not ask, even on a terminal.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def rm_command(names: tuple[str, ...], yes: bool, dry_run: bool) -> None:
    """Says what it will remove of each MODEL, asks if on a terminal, and removes it.

    MODEL is a name that `citric list` shows or that -m takes. Of a path, only the packed files in
    the cache go: your own files are never touched.
    """
    from citric_rs.sources import store

    models = list(
        {(it.name, it.revision): it for name in names for it in store.find(name)}.values()
    )
    for model in models:
        click.echo(f"{model.name}: {report.size(model.download_bytes + model.made_bytes)}")
        for file in (*model.downloads, *model.made):
            click.echo(f"  {file}")
    if any(model.downloads for model in models):
        report.note("[citric] other programs that use these downloads will fetch them again")
    if dry_run:
        return report.note("[citric] nothing was removed")
    if not yes and sys.stdin is not None and sys.stdin.isatty():
        click.confirm("Remove these files?", abort=True, err=True)
    store.remove(models)
    report.note("[citric] removed")


def _size(count: int) -> str:
    return report.size(count) if count else "-"

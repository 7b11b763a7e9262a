"""`trtgen engines`: the engines that trtgen has built into its default folders."""

import time
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from typer import Argument, Option

from trtgen import host
from trtgen.errors import TrtgenError
from trtgen.reporting import log

app = typer.Typer(help="List and remove the engines in the default folders.", no_args_is_help=True)


@app.command("list")
def list_engines() -> None:
    """Show each default folder's source, size and last use."""
    from trtgen.engine.inventory import default_folders

    folders = default_folders()
    log.info(f"Default folders in {host.default_root()}: {len(folders)}")
    if not folders:
        return
    table = Table("folder", "size", "last use", "source", box=None, pad_edge=False)
    for folder in folders:
        source = folder.source or "unknown"
        table.add_row(
            folder.path.name,
            decimal(folder.num_bytes()),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(folder.last_use())),
            f"{source} (gone)" if folder.source_is_gone() else source,
        )
    # `clean` takes these names, so they must never be cut to fit a terminal.
    Console(width=10_000, markup=False, emoji=False).print(table)


@app.command()
def clean(
    names: Annotated[
        list[str] | None,
        Argument(help="Folders or sources, as `list` shows them. Default: those that are gone."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove the named folders, or those whose checkpoint is gone."""
    from trtgen.engine.inventory import default_folders, named_folders

    if names:
        folders = named_folders(names)
    else:
        folders = [folder for folder in default_folders() if folder.source_is_gone()]
    if not folders:
        log.info("No engine's checkpoint is gone, so nothing is removed.")

    num_kept = 0
    for folder in folders:
        size = decimal(folder.num_bytes())
        try:
            if dry_run:
                folder.check_removable()
            else:
                folder.remove()
        except TrtgenError as error:
            num_kept += 1
            log.error(str(error))
        else:
            print(f"{'Would remove' if dry_run else 'Removed'} {folder.path} ({size})")
    raise typer.Exit(1 if num_kept else 0)

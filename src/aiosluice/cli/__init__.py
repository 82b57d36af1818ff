"""The commands. Each lives in a file of its own and is listed here."""

import click

from .demo import demo
from .run import run
from .simulate import simulate
from .status import status


@click.group(
    commands=[demo, run, simulate, status],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="aiosluice")
def cli() -> None:
    """Use an API's whole quota without being told 429."""

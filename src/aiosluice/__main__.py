"""The `aiosluice` command, also run as `python -m aiosluice`."""

import sys


def main() -> None:
    try:
        from .cli import cli
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("click", "rich"):
            raise
        sys.exit("The aiosluice command needs the cli extra. In a clone: pip install '.[cli]'")
    cli(prog_name="aiosluice")


if __name__ == "__main__":
    main()

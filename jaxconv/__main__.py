"""The command line: `python -m jaxconv`."""

import argparse
import sys

from jaxconv._tools import info
from jaxconv._tools.bench import command as bench
from jaxconv._tools.check import command as check
from jaxconv._tools.count import command as count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxconv")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module, about in (
        ("info", info, "Print what a bug report needs."),
        ("check", check, "Run every algorithm of this machine against exact results."),
        ("bench", bench, "Time the layers of real networks against stock JAX and PyTorch."),
        ("count", count, "Count what whole models would launch and move on an H100, with no card."),
    ):
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(run=module.run)
        if module is not info:
            module.add_arguments(command)
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

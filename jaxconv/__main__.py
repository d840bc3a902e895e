"""The command line: `python -m jaxconv`."""

import argparse
import sys

from jaxconv._bench import command as bench
from jaxconv._bench.measure import DisagreementError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxconv")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Time the layers of real networks against stock JAX and PyTorch."
    bench.add_arguments(commands.add_parser("bench", help=about, description=about))
    try:
        bench.run(parser.parse_args())
    except (ValueError, OSError, DisagreementError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()

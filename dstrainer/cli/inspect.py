"""Describe a checkpoint: its step, layout, size and networks."""

import json

from jsonargparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=str, help="A checkpoint, a folder of them or a run's folder.")
    parser.add_argument("--verify", action="store_true", help="Read every byte and check it.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")


def run(arguments: Namespace) -> int:
    from dstrainer.checkpoint.describe import as_text, describe
    from dstrainer.checkpoint.locate import open_source
    from dstrainer.checkpoint.location import parse_location

    source = open_source(parse_location(arguments.checkpoint))
    if arguments.verify:
        source.verify()
    description = describe(source) | {"verified": arguments.verify}
    print(json.dumps(description, indent=2) if arguments.json else as_text(description))
    return 0

"""Rank nodes by their record as culprits, and list those to exclude."""

import argparse

from rankwatch.base.text import printable
from rankwatch.cli.listing import add_folder_arguments, folder_of, read_listing
from rankwatch.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    from rankwatch.runs.node_record import rank_nodes
    from rankwatch.views.history import nodes_text

    folder = folder_of(options)
    listing = read_listing(folder, all_users=options.all_users, findings=True)
    nodes = rank_nodes(listing.runs)
    if options.json:
        exclude = ",".join(node.node for node in nodes if node.suspect)
        print_json({"nodes": nodes, "exclude": exclude, "skipped": listing.skipped})
    else:
        print(nodes_text(nodes) if nodes else f"No run in {printable(str(folder))} names a node.")
    return 0

"""The `rankwatch` command: its entry point, and helpers that the subcommands share."""

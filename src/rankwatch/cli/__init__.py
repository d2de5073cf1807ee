"""The `rankwatch` command, one file for each subcommand."""

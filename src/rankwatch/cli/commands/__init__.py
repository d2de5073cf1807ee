"""One file for each subcommand. The file's name is the command's name, and its docstring is the help."""

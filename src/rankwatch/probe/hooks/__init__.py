"""One file for each thing that is hooked. Each has an `install(probe)`."""

"""The subcommands of `compile-explorer`, one to a file. `explorer.cli` reads the command line."""

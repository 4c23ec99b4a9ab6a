"""The `shardmill` command: one module for each subcommand."""

"""The `foveal` command. Each subcommand imports the engine only when it runs."""

"""The `hyperexpert` command: a file for each subcommand, with its flags and its job."""

"""The command line: each subcommand parses its options and makes one library call."""

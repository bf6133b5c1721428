"""The subcommands of `tilert`, a module for each."""

"""The command-line interface. Each command is a module that parses its flags with Fire and calls `packtrain.api`."""

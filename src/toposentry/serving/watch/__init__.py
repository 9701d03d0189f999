"""The parts of the `watch` command, which scores files as they arrive in a folder."""

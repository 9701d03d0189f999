"""The `demo` command, and the built-in models and images that it runs on."""

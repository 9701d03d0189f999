"""Make the site render the docstrings' examples as code."""

from griffe import Extension


class DoctestSections(Extension):
    """Renames each `Example:` section to `Examples:`, the only title under which Griffe parses doctests."""

    def on_instance(self, *, obj, **_) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

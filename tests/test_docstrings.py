"""Every name without an underscore is explained, and the documented API in full."""

import ast
import importlib
import inspect
import pkgutil
import re
from dataclasses import is_dataclass

import pytest

import toposentry

MODULES = [
    found.name
    for found in pkgutil.walk_packages(toposentry.__path__, "toposentry.")
    if not found.name.endswith("__main__")
]
API_MODULES = ["", ".detectors", ".models", ".evaluation", ".stats", ".topology"]
# Users receive these or subclass them, and never call them, so they need no example.
NOT_CALLED = {"BatchDetector", "Features", "ModelRecipe", "Observations", "PassRequest"}


def api():
    modules = [importlib.import_module(f"toposentry{name}") for name in API_MODULES]
    found = {getattr(module, name) for module in modules for name in module.__all__}
    return sorted((one for one in found if inspect.isclass(one) or inspect.isfunction(one)), key=repr)


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]


def gaps(function, text):
    """What the docstring `text` leaves out."""
    missing = [name for name in parameters(function) if not re.search(rf"^ +\**{name}:", text, re.MULTILINE)]
    returns = inspect.signature(function).return_annotation is not None and not inspect.isclass(function)
    return missing + ["Returns:"] * (returns and "Returns:" not in text and not text.startswith("Return "))


@pytest.mark.parametrize("name", MODULES)
def test_every_name_without_an_underscore_has_a_docstring(name):
    module = importlib.import_module(name)
    missing = [] if module.__doc__ else ["the module"]
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.name.startswith("_"):
            missing += [] if ast.get_docstring(node) else [node.name]
            methods = [one for one in node.body if isinstance(one, ast.FunctionDef) and one.name[0] != "_"]
            for method in methods if isinstance(node, ast.ClassDef) else ():
                # An override may rely on the docstring of the method that it replaces.
                inherited = (
                    getattr(base, method.name, None) for base in getattr(module, node.name).__mro__[1:]
                )
                if not ast.get_docstring(method) and not any(one and one.__doc__ for one in inherited):
                    missing.append(f"{node.name}.{method.name}")
    assert missing == []


@pytest.mark.parametrize("public", api(), ids=lambda one: f"{one.__module__}.{one.__name__}")
def test_the_api_gives_parameters_results_and_examples(public):
    if inspect.isclass(public) and issubclass(public, Exception):
        assert public.__doc__
        return
    missing = gaps(public, public.__doc__)
    is_result = is_dataclass(public) and "Attributes:" in public.__doc__
    if not is_result and public.__name__ not in NOT_CALLED and ">>>" not in public.__doc__:
        missing.append("an example")
    for name, member in vars(public).items() if inspect.isclass(public) else ():
        method = getattr(member, "__func__", member)
        if inspect.isfunction(method) and method.__doc__ and (name[0] != "_" or name == "__call__"):
            missing += [f"{name}: {gap}" for gap in gaps(method, method.__doc__)]
    assert missing == []

"""toposentry tells the owner of a vision model which incoming images were crafted to fool it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from toposentry import stats as stats
    from toposentry import topology as topology
    from toposentry.attacks import attack as attack
    from toposentry.errors import ToposentryError as ToposentryError
    from toposentry.evaluation import Evader as Evader
    from toposentry.evaluation import evaluate as evaluate
    from toposentry.graphs import induced_graph as induced_graph
    from toposentry.graphs import prune as prune
    from toposentry.models import Model as Model
    from toposentry.models import load_model as load_model
    from toposentry.models import wrap as wrap
    from toposentry.results import Arrival as Arrival
    from toposentry.results import ImageResult as ImageResult
    from toposentry.results import Report as Report
    from toposentry.sentry import Sentry as Sentry
    from toposentry.sentry.inspection import inspect as inspect
    from toposentry.serving.cluster import scan_on_ray as scan_on_ray
    from toposentry.serving.monitor import Monitor as Monitor

# A module is imported when one of its names is first used, so `toposentry --help` never imports torch.
_EXPORTS = {
    "attacks": ["attack"],
    "errors": ["ToposentryError"],
    "evaluation": ["Evader", "evaluate"],
    "graphs": ["induced_graph", "prune"],
    "models": ["Model", "load_model", "wrap"],
    "results": ["Arrival", "ImageResult", "Report"],
    "sentry": ["Sentry"],
    "sentry.inspection": ["inspect"],
    "serving.cluster": ["scan_on_ray"],
    "serving.monitor": ["Monitor"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = [*_MODULE_OF, "stats", "topology"]


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

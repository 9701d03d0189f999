"""Saves what an object has learnt as plain data, so that loading it runs no code."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from toposentry.arrays import Array, Arrays
from toposentry.errors import ToposentryError

_TENSOR_SUFFIX = ":tensor"


class Saveable:
    """Saves an object's attributes, if they are arrays, tensors, or values that JSON can hold.

    A class that keeps anything else, such as a scikit-learn estimator, overrides `state` and `restore`.
    """

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """Describe the object as data. Values of a `functools.cached_property` are left out.

        Returns:
            Settings that JSON can hold, and named arrays.
        """
        settings, arrays = dict[str, Any](), dict[str, Array]()
        for name, value in vars(self).items():
            if isinstance(getattr(type(self), name, None), cached_property):
                continue
            if isinstance(value, torch.Tensor):
                arrays[name + _TENSOR_SUFFIX] = value.detach().cpu().numpy()
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                arrays[name] = value
            else:
                try:
                    settings[name] = json.loads(json.dumps(value, default=np.generic.item))
                except TypeError:
                    raise ToposentryError(
                        f"cannot save the attribute '{name}' of {type(self).__name__}, a "
                        f"{type(value).__name__}; keep arrays and numbers, or override state and restore"
                    ) from None
        return settings, arrays

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        """Rebuild an object from its `state`, without calling `__init__`.

        Args:
            settings: The settings that `state` returned. Tuples have become lists.
            arrays: The arrays that `state` returned.

        Returns:
            The object.
        """
        vars(restored := cls.__new__(cls)).update(settings)
        for name, values in arrays.items():
            attribute = name.removesuffix(_TENSOR_SUFFIX)
            vars(restored)[attribute] = values if attribute == name else torch.tensor(values)
        return restored

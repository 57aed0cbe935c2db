"""Tells which layers are of one model, and so pass deferred sums to each other.

A host makes each layer by itself. So layers with the same path and hidden size count as one model, until a layer's
number comes a second time: that layer starts another model.
"""

import weakref

from .. import _native

_Key = tuple[str, int]


class Model:
    """The layers of one model, with the carry between them. Each layer keeps its model alive."""

    def __init__(self, key: _Key) -> None:
        self.key, self.carry = key, _native.Carry()
        self.layers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        _MODELS[:] = [*(it for it in _MODELS if it()), weakref.ref(self)]

    def __deepcopy__(self, memo: dict[int, object]) -> "Model":
        """Layers that are copied together join one new model."""
        return Model(self.key)


# Oldest first.
_MODELS: list[weakref.ref[Model]] = []


def join(layer: object, number: int, key: _Key, known: Model | None) -> Model:
    """The model of a layer with this `number`. It stays in the `known` one if that still fits."""
    if known is not None:
        known.layers.pop(layer, None)
    candidates = [known, *(it() for it in _MODELS)]
    fitting = (it for it in candidates if it and it.key == key and number not in it.layers.values())
    model = next(fitting, None) or Model(key)
    model.layers[layer] = number
    return model

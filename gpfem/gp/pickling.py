"""Pickle objects that hold lambdas, closures or decorated forms, which have no importable name."""

import io
import pickle
from typing import Self, SupportsIndex

import cloudpickle


class PickledByValue:
    """A base class that serializes itself with cloudpickle under any pickler."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        stream = io.BytesIO()
        _Pickler(stream).dump(self)
        return pickle.loads, (stream.getvalue(),)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> object:
        """Keep nested objects in this stream, so that they still share their arrays."""
        if isinstance(obj, PickledByValue):
            return object.__reduce_ex__(obj, self.proto)
        return super().reducer_override(obj)

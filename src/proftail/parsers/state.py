"""Serialises the state of pipeline objects to a checkpoint, and restores it."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np

State = dict[str, Any]
"""Nested dicts, lists, tuples, numbers, text, bytes, None and NumPy arrays of plain dtypes.

A checkpoint restores tuples as lists, except as dict keys. Integers must fit 64 bits.
"""


class Stateful:
    """An object with stored state. `SAVED` maps each stored key to its attribute; `Stateful` attributes nest.

    A tuple lists keys whose attributes have the same name. The keys are part of a versioned format, but the attribute
    names are not. A saved state shares memory with the object: encode it before the object is used again.
    """

    SAVED: ClassVar[Mapping[str, str] | tuple[str, ...]] = ()

    def save_state(self) -> State:
        values = {key: getattr(self, attribute) for key, attribute in self._get_stored_attributes().items()}
        return {key: value.save_state() if isinstance(value, Stateful) else value for key, value in values.items()}

    def restore_state(self, state: State) -> None:
        """Load the result of `save_state` into a newly constructed object."""
        for key, attribute in self._get_stored_attributes().items():
            current = getattr(self, attribute)
            if isinstance(current, Stateful):
                current.restore_state(state[key])
            else:
                setattr(self, attribute, state[key])

    def _get_stored_attributes(self) -> Mapping[str, str]:
        return self.SAVED if isinstance(self.SAVED, Mapping) else {key: key for key in self.SAVED}


def encode_state(value: object) -> Any:
    """Convert a `msgspec.Struct` to the types of a `State`. Arrays are shared, not copied."""
    return msgspec.to_builtins(value, builtin_types=(bytes, np.ndarray), enc_hook=_encode_custom_type)


def decode_state[T](state: object, state_type: type[T]) -> T:
    """Invert `encode_state`. Raises `msgspec.ValidationError`, with the path of the value that does not match."""
    return msgspec.convert(state, state_type, builtin_types=(bytes,), dec_hook=_decode_custom_type)


def _encode_custom_type(value: object) -> object:
    if isinstance(value, Stateful):
        return value.save_state()
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"stored state cannot hold a value of type {type(value).__name__}")


def _decode_custom_type(value_type: Any, state: Any) -> object:
    """A `Stateful` field is restored into an object built without arguments. Arrays pass through."""
    if isinstance(value_type, type) and issubclass(value_type, Stateful):
        value = value_type()
        value.restore_state(state)
        return value
    return state

"""Dicts, lists and sets from outside. Each is guarded as far as it is read, and a change to it is held back."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from operator import methodcaller
from typing import Any

from .guard import MISSING, Check, Read
from .proxies import BINARY_METHODS, Proxy, map_nested, referent_of, source_of
from .recorder import Source
from .sizes import specialised
from .state import Effect, State, is_immutable

_CHANGE_A_LIST = {"append", "extend", "insert", "pop", "remove", "clear", "reverse", "sort", "__setitem__"}
_CHANGE_A_LIST |= {"__delitem__", "__iadd__", "__imul__"}


def item(tracer: State, mapping: Source, key: Any) -> Any:
    """What the code gets for this key of a dict, or MISSING."""
    if tracer.written and key in (written := tracer.written.get(id(mapping.value), ())):
        return written[key]
    entry = tracer.recorder.item(mapping, key)
    return MISSING if entry.value is MISSING else tracer.wrap(entry, key)


def set_item(tracer: State, mapping: Proxy, key: Any, value: Any, proxy_for_key: Any = None) -> None:
    """MISSING deletes the key."""
    source = referent_of(mapping).source
    assert source is not None
    tracer.require_play(f"it changes `{source.name}.{key}`" if type(key) is str else f"it changes `{source.name}`")
    written = tracer.written.setdefault(id(source.value), {})
    if written.get(key) is MISSING:
        tracer.refuse(f"it reorders `{source.name}`")
    if earlier := (source.items or {}).get(key):
        if type(earlier.value) is int:
            _note_counter(tracer, earlier, key)
        if not source.is_argument and key not in written and proxy_for_key is None:
            tracer.shared_reads.append((mapping, key, item(tracer, source, key)))
        tracer.replaced[earlier] = value
    written[key] = value
    base: Any = OrderedDict if isinstance(source.value, OrderedDict) else dict
    key = key if proxy_for_key is None else proxy_for_key
    method, args = (base.__delitem__, (key,)) if value is MISSING else (base.__setitem__, (key, value))
    tracer.effects.append(Effect(method, mapping, args))


def _note_counter(tracer: State, source: Source, key: Any) -> None:
    if not source.is_argument:  # those are run-time numbers anyway
        tracer.require_known_change(key)


def call_dict_method(tracer: State, name: str, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    referent = referent_of(mapping)
    if (source := referent.source) is None:
        return _call_own_dict_method(tracer, name, mapping, args, kwargs)
    if name in ("__iter__", "keys", "values", "items", "__len__") or (name == "copy" and referent.cls is dict):
        if name == "__len__" and id(source.value) not in tracer.written:
            return specialised(tracer.wrap(tracer.recorder.read(Read.LENGTH, source)))
        keys = _keys(tracer, source)
        contents = dict.fromkeys(keys) if name in ("__iter__", "keys", "__len__") else None
        return getattr(contents or {key: item(tracer, source, key) for key in keys}, name)()
    if name not in ("__getitem__", "get", "__contains__", "__setitem__", "__delitem__", "pop", "setdefault"):
        tracer.refuse(f"it may change `{source.name}` ({name})")

    key, *rest = args
    if name == "__setitem__" and (owner := source_of(key)) and type(owner.value).__hash__ is object.__hash__:
        tracer.keep_apart(mapping)
        return set_item(tracer, mapping, owner.value, rest[0], proxy_for_key=key)  # as a hook keeps its module's output
    key = map_nested(tracer.real, specialised(key))
    if name == "__contains__":
        return _contains(tracer, source, key)
    if name == "__setitem__":
        tracer.keep_apart(mapping)
        return set_item(tracer, mapping, key, *rest)
    found = item(tracer, source, key)
    if found is MISSING and name != "setdefault":
        if name == "get" or rest:
            return (*rest, None)[0]
        if name == "__getitem__" and hasattr(referent.cls, "__missing__"):
            return tracer.special_method(mapping, "__missing__", (args[0],))
        raise KeyError(key)
    if name in ("__delitem__", "pop") or found is MISSING:
        tracer.keep_apart(mapping)
        set_item(tracer, mapping, key, (*rest, None)[0] if found is MISSING else MISSING)
    return item(tracer, source, key) if name == "setdefault" else found


def _contains(tracer: State, mapping: Source, key: Any) -> bool:
    recorder, written = tracer.recorder, tracer.written.get(id(mapping.value), {})
    if key in written:
        return written[key] is not MISSING
    if (entry := recorder.item(mapping, key)).value is not MISSING:
        recorder.require_apart(entry, recorder.constant(MISSING))
    return entry.value is not MISSING


def _keys(tracer: State, mapping: Source) -> list[Any]:
    reader = _keys_in_order if isinstance(mapping.value, OrderedDict) else _keys_as_stored
    listed = tracer.recorder.read(Read.APPLY, mapping, tuple if type(mapping.value) in (dict, OrderedDict) else reader)
    keys = map_nested(tracer.real, specialised(tracer.wrap(listed)))
    written = tracer.written.get(id(mapping.value), {})
    if not all(map(is_immutable, written)):
        tracer.refuse(f"it goes through `{mapping.name}` after it has made an object a key of that")
    return [key for key in {**dict.fromkeys(keys), **written} if written.get(key) is not MISSING]


def _keys_in_order(mapping: OrderedDict[Any, Any]) -> tuple[Any, ...]:
    return tuple(OrderedDict.__iter__(mapping))


def _keys_as_stored(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(dict.__iter__(mapping))


def _call_own_dict_method(tracer: State, name: str, mapping: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an instance of a dict's subclass that the code has made, such as a `ModelOutput`."""
    referent = referent_of(mapping)
    if name in ("__init__", "update") and issubclass(referent.cls, OrderedDict):
        for key, value in dict(*args, **kwargs).items():
            mapping[key] = value  # an OrderedDict goes through its subclass's `__setitem__`
        return None
    plain = {"__init__", "__getitem__", "__setitem__", "__delitem__", "__contains__", "__len__", "__iter__"}
    if name not in plain | {"get", "keys", "values", "items"} or hasattr(referent.cls, "__missing__"):
        tracer.refuse(f"it calls `{name}` on a {referent.cls.__name__}")
    return getattr(referent.items, name)(*args, **kwargs)


def items_of(tracer: State, sequence: Proxy) -> list[Any]:
    """A real list of what the code sees in a list or a tuple from outside."""
    referent = referent_of(sequence)
    if referent.items is None:
        source, recorder = referent.source, tracer.recorder
        assert source is not None
        frozen = recorder.read(Read.APPLY, source, tuple, source.name)
        recorder.require(Check.SAME, recorder.read(Read.APPLY, frozen, len), len(frozen.value))
        sources = (recorder.item(frozen, at) for at in range(len(frozen.value)))
        referent.items = [
            *(tracer.wrap(each, source.name) for each in sources),
            *tracer.written.get(id(source.value), ()),
        ]
    return referent.items


def call_list_method(tracer: State, name: str, sequence: Any, /, *args: Any, **kwargs: Any) -> Any:
    referent = referent_of(sequence)
    source = referent.source
    assert source is not None
    if name in BINARY_METHODS and type(args[0]) is Proxy and referent_of(args[0]).cls is list:
        args = (items_of(tracer, args[0]),)
    if name not in _CHANGE_A_LIST:
        items = items_of(tracer, sequence)
        return getattr(items if issubclass(referent.cls, list) else tuple(items), name)(*args, **kwargs)

    tracer.require_play(f"it changes `{source.name}`")
    tracer.keep_apart(sequence)
    if name == "append":  # this needs no look at the list, which may be longer at each call
        tracer.written.setdefault(id(source.value), []).append(args[0])
        tracer.effects.append(Effect(list.append, sequence, args))
        return None if referent.items is None else referent.items.append(args[0])
    if any(type(each) is int for each in source.value):
        _note_counter(tracer, source, source.name)
    items = items_of(tracer, sequence)
    if not source.is_argument and not any(container is sequence for container, _, _ in tracer.shared_reads):
        tracer.shared_reads.append((sequence, None, tuple(items[: len(source.value)])))
    result = getattr(items, name)(*args, **kwargs)
    tracer.effects.append(Effect(list.__setitem__, sequence, (slice(None), tuple(items))))
    return sequence if result is items else result


def call_set_method(tracer: State, name: str, collection: Any, /, *args: Any) -> Any:
    source, recorder = referent_of(collection).source, tracer.recorder
    assert source is not None
    reader: Callable[[Any], Any]
    if name in ("add", "discard") and call_set_method(tracer, "__contains__", collection, *args) == (name == "add"):
        return None  # it changes nothing, as when a module's buffer is assigned
    if name in ("__contains__", "__len__"):
        reader = methodcaller(name, *map_nested(tracer.real, specialised(args)))
    elif name == "__iter__":
        reader = tuple
    else:
        tracer.refuse(f"it may change `{source.name}` ({name})")
    found = specialised(tracer.wrap(recorder.read(Read.APPLY, source, reader, source.name)))
    return iter(found) if name == "__iter__" else found

"""A `tensorrt` module with exactly the names, arguments and writable attributes of one real version."""

import enum
import inspect
import re
import types

CALLBACKS = (
    "ILogger",
    "IProfiler",
    "IProgressMonitor",
    "IOutputAllocator",
    "IAlgorithmSelector",
    "IInt8EntropyCalibrator2",
    "IInt8MinMaxCalibrator",
)
TYPES = {"float32": "FLOAT", "float16": "HALF", "int32": "INT32", "int8": "INT8"}
PLAIN = {"int": int, "typing.SupportsInt": int, "str": str, "bool": bool, "tuple": tuple, "list": list}


class Behaviour:
    """The working part of a class. The code under test sees it only through `Guarded`."""


class Guarded:
    def __init__(self, api, behaviour):
        vars(self).update(_api=api, _behaviour=behaviour, _kind=type(behaviour).__name__)

    def _member(self, name):
        member = self._api.classes[self._kind].get(name)
        if member is None:
            raise AttributeError(f"TensorRT {self._api.version} has no {self._kind}.{name}")
        return member

    def __getattr__(self, name):
        member = self._member(name)
        if not hasattr(self._behaviour, name):
            raise NotImplementedError(f"the stand-in has no behaviour for {self._kind}.{name}")
        value = getattr(self._behaviour, name)
        return self._api.guard(value) if member in ("r", "rw") else self._api.method(name, value, member)

    def __setattr__(self, name, value):
        if self._member(name) != "rw":
            raise AttributeError(f"{self._kind}.{name} is read-only in TensorRT {self._api.version}")
        setattr(self._behaviour, name, unguard(value))


def unguard(value):
    return value._behaviour if isinstance(value, Guarded) else value


class Api:
    def __init__(self, description):
        self.classes, self.names = description.classes, description.names
        self.version = description.version
        self.major = int(self.version.split(".")[0])
        self.enums = {name: enum.IntEnum(name, members) for name, members in description.enums.items()}
        self.callbacks = {name: self._callback(name) for name in CALLBACKS}

    def module(self, factories):
        offered = {
            **self.enums,
            **self.callbacks,
            **{name: self.enums["DataType"][member] for name, member in TYPES.items()},
            **{name: self.method(name, factory, []) for name, factory in factories.items()},
        }
        module = types.ModuleType("tensorrt")
        vars(module).update({name: offered[name] for name in self.names if name in offered})
        module.__version__ = self.version
        return module

    def guard(self, value):
        return Guarded(self, value) if isinstance(value, Behaviour) else value

    def method(self, name, function, signatures):
        def call(*arguments):
            arguments = [unguard(argument) for argument in arguments]
            if signatures and not any(self._accepts(signature, arguments) for signature in signatures):
                raise AssertionError(f"{name}{signatures} of TensorRT {self.version} was given {arguments}")
            return self.guard(function(*arguments))

        return call

    def _accepts(self, signature, arguments):
        parameters = _parameters(signature)
        required = sum(not optional for _, optional in parameters)
        return required <= len(arguments) <= len(parameters) and all(
            self._is_a(argument, kind) for argument, (kind, _) in zip(arguments, parameters, strict=False)
        )

    def _is_a(self, value, kind):
        kind = kind.rpartition("::")[2]
        if kind in self.enums or kind in self.callbacks:
            return isinstance(value, self.enums.get(kind) or self.callbacks[kind])
        if kind in self.classes:
            return type(value).__name__ == kind
        if kind == "Dims" or kind.endswith(("List[int]", "Sequence[typing.SupportsInt]")):
            return isinstance(value, tuple | list) and all(isinstance(size, int) for size in value)
        if kind.lower().endswith("buffer"):
            return not isinstance(value, str) and memoryview(value).contiguous
        return isinstance(value, PLAIN.get(kind, ()))

    def _callback(self, name):
        """A class to derive from. A method that TensorRT would never call, or not like that, is refused."""
        members = self.classes.get(name)

        def check(cls):
            for method, function in vars(cls).items():
                # The descriptions list only some of an allocator's methods: the rest exist only as overrides.
                if (
                    inspect.isfunction(function)
                    and members
                    and (name != "IOutputAllocator" or method in members)
                ):
                    count = len(inspect.signature(function).parameters) - 1
                    assert count in [len(_parameters(signature)) for signature in members[method]], method

        return type(name, (), {"__init_subclass__": classmethod(check)})


def _parameters(signature):
    """Each parameter's type, and whether it has a default."""
    inside = re.sub(r"<[^>]*>", "default", signature.partition(") ->")[0][1:])
    return [(kind, bool(default)) for kind, default in re.findall(r"\w+: ([\w.:\[\]]+)( =)?", inside)]

"""Reading a pickle as plain data. Nothing that it names is imported, built or called.

Python's own unpickler is not used even with a list of allowed names: a few bytes can make it allocate gigabytes, or
hash a nest of tuples for ever. This one follows the opcodes that `pickletools` parses, and only fills lists and dicts.
"""

import codecs
import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

MOST_STEPS = 10_000_000  # opcodes. A checkpoint has some 100,000, and an infos file with its history a few million

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_SHORT_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_REFUSED = {"EXT1", "EXT2", "EXT4", "PERSID", "NEXT_BUFFER", "READONLY_BUFFER"}


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """A class or function that the pickle names, or the call of it that the pickle asks for."""

    name: str  # such as "argparse.Namespace"
    arguments: tuple[Any, ...] = ()
    state: Any = None  # an object's attributes


def read_pickle(file: Any, persistent: Callable[[Any], Any] = lambda identifier: identifier) -> Any:
    """The next pickle of a `BytesIO` or `mmap`, which unlike a file allocate no more than they hold.

    Dicts keep only their text keys, sets are lists, and Python 2's strings are read as Latin-1.
    `persistent` turns a persistent id into what stands for it. Raises `ValueError`.
    """
    try:
        return _Machine(persistent).run(file)
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("its pickle is malformed") from None


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any]) -> None:
        self._persistent = persistent
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._steps = 0

    def run(self, file: Any) -> Any:
        while (opcode := _OPCODES.get(file.read(1))) and opcode.name not in _REFUSED:
            self._spend(1)
            if opcode.name == "STOP":
                return self._stack.pop()
            if opcode.name == "STRING":  # `pickletools` insists on ASCII
                argument: Any = codecs.decode(file.readline()[1:-2], "unicode_escape")
            else:
                argument = opcode.arg.reader(file) if opcode.arg else None
            self._follow(opcode.name, argument)
        raise ValueError("its pickle ends early, or holds an unknown opcode")

    def _follow(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":  # only small numbers, whose hashes cannot collide
                self._memo[len(self._memo) if argument is None else argument & 0xFFFFFFFF] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(1 if opcode == "APPEND" else None)
                if isinstance(self._stack[-1], list):
                    self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                if isinstance(self._stack[-1], dict):
                    self._stack[-1].update(_table(zip(items[::2], items[1::2], strict=True)))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Record):
                    stack[-1].state = state
            case "POP" | "POP_MARK":
                self._take(1 if opcode == "POP" and stack else None)
            case "PROTO" | "FRAME":
                pass
            case _:
                value = self._value(opcode, argument)
                self._stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        """What an opcode pushes."""
        match opcode:
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                return self._take(0 if opcode.startswith("EMPTY") else None)
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                return tuple(self._take(_SHORT_TUPLES.get(opcode)))
            case "EMPTY_DICT" | "DICT":
                items = self._take(0 if opcode == "EMPTY_DICT" else None)
                return _table(zip(items[::2], items[1::2], strict=True))
            case "DUP":
                return self._stack[-1]
            case "GLOBAL":
                return Record(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Record(".".join(part[:200] for part in self._take(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return self._call(*self._take(3 if opcode == "NEWOBJ_EX" else 2)[:2])
            case "INST":
                return Record(argument.replace(" ", "."), tuple(self._take(None)))
            case "OBJ":
                named, *arguments = self._take(None)
                return self._call(named, tuple(arguments))
            case "BINPERSID":
                return self._persistent(self._stack.pop())
        return _CONSTANTS.get(opcode, argument)  # all that is left is a number, a string or bytes

    def _call(self, named: Any, arguments: Any) -> Any:
        if not isinstance(named, Record) or not isinstance(arguments, tuple):
            raise TypeError
        if named.name == "collections.OrderedDict":  # Python 2 gives the items as an argument
            pairs = arguments[0] if arguments else ()
            self._spend(len(pairs))
            return _table(pairs)
        if named.name in ("copy_reg._reconstructor", "copyreg._reconstructor"):  # an object, before protocol 2
            return Record(arguments[0].name)
        return Record(named.name, arguments)

    def _take(self, count: int | None) -> list[Any]:
        """Pop the last `count` values, or else all since the last mark."""
        if count is None:
            items, self._stack = self._stack, self._below_marks.pop()
            return items
        return [self._stack.pop() for _ in range(count)][::-1]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise ValueError(f"its pickle is over the limit of {MOST_STEPS:,} steps")


def _table(pairs: Iterable[Any]) -> dict[str, Any]:
    return {key: value for key, value in pairs if isinstance(key, str)}

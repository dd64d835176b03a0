"""Small changes to bytes, JSON, arrays and pickles. `chance` is a `random.Random`."""

import copy
import pickle
import pickletools
from collections import defaultdict

import numpy as np

NUMBERS = [-1, 0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 63, 64, 65, 127, 128, 129, 255, 256, 257, 2048, 16384, 65536]
NUMBERS += [2**20, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1, 2**63, 2**64, -(2**31), -(2**63)]
TEXTS = ["", " ", "word", "features", "%0", "\n", "\0", "猫", "{", "{subject}" * 20, "[" * 99, "../x", "x" * 5000]
FLOATS = [0.0, -0.0, 0.5, -1.0, 1e-38, 1e-45, 100.0, 65504.0, 1e19, 3e38, -3e38, 1e308]
ANYTHING = [*NUMBERS, *TEXTS, *FLOATS, None, True, False, [], {}, [[]], [0], [""], {"": 0}]
DTYPES = ["f2", "f4", "f8", "i1", "u1", "i4", "i8", "?"]


def mutate_bytes(content, chance):
    content, at = bytearray(content), chance.randrange(len(content) + 1)
    at = chance.choice([at, at, min(at, chance.randrange(600)), max(at, len(content) - chance.randrange(600))])
    size, source = chance.choice([1, 1, 2, 4, 8]), chance.randrange(len(content) + 1)
    match chance.randrange(6):
        case 0:
            del content[at:]
        case 1:
            del content[at : at + size]
        case 2:
            content[at:at] = content[source : source + chance.randrange(64)]
        case 3:
            content[at : at + size] = (chance.choice(NUMBERS) % 256**size).to_bytes(size, "little")
        case _:
            content[at : at + size] = chance.randbytes(size)
    return bytes(content)


def _places(node, role, found):
    """Each place in a JSON tree, by its role. A vocabulary's words all have one role, and so are seldom chosen."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        own = (*role, key if isinstance(node, dict) else "*")
        found[own].append((node, key))
        _places(node[key], own, found)
    return found


def mutate_json(tree, chance):
    """In place."""
    if not (roles := list(_places(tree, (), defaultdict(list)).values())):
        return
    alike = chance.choice(roles)
    (node, key), (other, other_key) = chance.choice(alike), chance.choice(alike)
    match chance.randrange(8), node[key]:
        case 0, _:
            del node[key]
        case 1, _ if isinstance(node, list):
            node[key:key] = [copy.deepcopy(node[key]) for _ in range(chance.choice([1, 1, 2, 40, 600]))]
        case 2 | 3, _:
            node[key] = copy.deepcopy(other[other_key])
        case 4 | 5 | 6, bool(value):
            node[key] = not value
        case 4 | 5 | 6, int(value):
            node[key] = chance.choice([value - 1, value + 1, chance.choice(NUMBERS)])
        case 4 | 5 | 6, float():
            node[key] = chance.choice(FLOATS)
        case 4 | 5, str(value):
            node[key] = mutate_bytes(value.encode(), chance).decode(errors="ignore")
        case _:
            node[key] = copy.deepcopy(chance.choice(ANYTHING))


def mutate_array(array, chance):
    shape = list(array.shape)
    match chance.randrange(6):
        case 0:
            return array.astype(chance.choice(DTYPES))
        case 1:
            return chance.choice([array.T, array.ravel(), array[None], np.resize(array, ())])
        case 2 if shape:
            shape[chance.randrange(len(shape))] = chance.choice([n for n in NUMBERS if 0 <= n <= 2048])
            return np.resize(array, shape)
    flat = array.flatten()
    values = [*FLOATS, np.nan, np.inf] if array.dtype.kind == "f" else [n for n in NUMBERS if abs(n) < 2**63]
    flat[:: chance.choice([1, 3, 1000])] = np.array(chance.choice(values)).astype(array.dtype)
    return flat.reshape(shape)


def opcodes_of(file):
    """The next pickle of a `BytesIO`, as the bytes of each opcode."""
    starts = [start for _, _, start in pickletools.genops(file)]
    return [file.getvalue()[start:end] for start, end in zip(starts, [*starts[1:], file.tell()], strict=True)]


def mutate_pickle(opcodes, chance):
    """In place. Most changes keep the stack's depth, so that they get past the parser."""
    kinds = defaultdict(list)
    for place, opcode in enumerate(opcodes):
        kinds[opcode[:1]].append(place)
    pushing = [places for kind, places in kinds.items() if kind in b"KMJGXUVILFNchj\x88\x89"] or [[0]]
    alike, anywhere = chance.choice(pushing), chance.randrange(len(opcodes))
    at = chance.choice(alike)
    match chance.randrange(10):
        case 0 | 1 | 2:
            opcodes[at] = opcodes[chance.choice(alike)]
        case 3 | 4:
            opcodes[at] = _pushing(chance.choice(NUMBERS))
        case 5 | 6:
            opcodes[at] = _pushing(chance.choice([*ANYTHING, 10**5000, "\ud800", (), float("nan")]))
        case 7:
            opcodes[at] = b"h" + chance.randbytes(1)  # an earlier object, which may hold this one
        case 8:
            opcodes[anywhere] = chance.choice([b"", chance.choice(opcodes), mutate_bytes(opcodes[anywhere], chance)])
        case _:
            opcodes[at] += chance.choice([b"\x85", b"2\x86", b"Q", b")R"]) * chance.choice([1, 100, 5000])


def _pushing(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]

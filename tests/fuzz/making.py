"""Odd inputs: damaged bytes, and values at the edges of what a type allows."""

import math

import msgspec
from msgspec import inspect

INTEGERS = [0, 1, 2, 3, 15, 16, 17, 511, 512, 2**16, 2**31 - 1, 2**31, 2**63 - 1, 2**64 - 1, -1, -(2**63)]
FLOATS = [0.0, -0.0, 5e-324, 1e-39, 1e-9, 0.01, 0.5, 1.0, 2.0, 100.0, 1e39, -2.0, -100.0, math.inf, -math.inf, math.nan]
TEXTS = ["", "a", "b", "é漢😀", "\0", "a\r\nb", '"\\', "%s{0}", "x" * 300]


def damaged(data, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data = rng.choice(
            [
                data[:at],
                data[:at] + data[at + rng.randint(1, 8) :],
                data[:at] + rng.randbytes(rng.randint(1, 8)) + data[at:],
                data[:at] + rng.randbytes(1) + data[at + 1 :],
                data[:at] + rng.randbytes(1) + data[at + 1 :],
            ]
        )
    return data


def odd(kind, rng, **given):
    """A value that decodes as `kind`. A field named in `given` gets what that function returns, at any depth."""

    def number(info, values):
        bounds = (info.ge, "__ge__"), (info.gt, "__gt__"), (info.le, "__le__"), (info.lt, "__lt__")
        allowed = [v for v in values if all(b is None or getattr(float(v), test)(float(b)) for b, test in bounds)]
        return rng.choice(allowed[: rng.choice([4, 8, None])])

    def size(info, sizes):
        return min(max(rng.choice(sizes), info.min_length or 0), info.max_length or 2**20)

    def make(info):
        match info:
            case inspect.StructType():
                chosen = [field for field in info.fields if field.required or rng.random() < 0.4]
                return info.cls(**{f.name: given[f.name]() if f.name in given else make(f.type) for f in chosen})
            case inspect.UnionType():
                return make(rng.choice(info.types))
            case inspect.IntType():
                return number(info, INTEGERS)
            case inspect.FloatType():
                return number(info, rng.sample(FLOATS, len(FLOATS)))
            case inspect.StrType():
                return rng.choice(["a", "b", "%s{0}"] if info.pattern else TEXTS)[: info.max_length]
            case inspect.BytesType():
                return rng.randbytes(size(info, [0, 1, 4, 17, 64]))
            case inspect.BoolType():
                return rng.random() < 0.5
            case inspect.LiteralType():
                return rng.choice(info.values)
            case inspect.TupleType():
                return tuple(map(make, info.item_types))
            case inspect.ListType() | inspect.FrozenSetType():
                items = [make(info.item_type) for _ in range(size(info, [0, 1, 1, 2, 5]))]
                return items if isinstance(info, inspect.ListType) else frozenset(items)
            case inspect.DictType():
                return {make(info.key_type): make(info.value_type) for _ in range(size(info, [0, 0, 1, 3]))}
        assert isinstance(info, inspect.NoneType), info
        return None

    return make(msgspec.inspect.type_info(kind))


def odd_json(rng, depth=4):
    if depth and rng.random() < 0.6:
        items = [odd_json(rng, depth - 1) for _ in range(rng.randint(1, 3))]
        return rng.choice([items, {f"{at}{rng.choice(TEXTS)}": item for at, item in enumerate(items)}])
    return rng.choice([None, True, -1, 0.5, "".join(rng.choices('[]{},"\\a', k=rng.randrange(9))), *TEXTS[:4]])

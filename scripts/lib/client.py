"""Writes a Rust crate that uses every public item of some libraries, from their rustdoc JSON.

Each use is one line, with the item's types spelled out. The compiler can then say whether a later version of the
libraries still suits programs that were written for this one: a deprecated alias does, and a changed type does not.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

Json = Any
STATIC = "'static"

# rustdoc lists impls of these traits, but they are unstable or hidden.
UNNAMEABLE = {"PublicFlags", "Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}
# rustdoc gives the path at which an item is defined. It is taken to be public in std's top module, or in its crate's
# root, unless it lies under one of these.
PUBLIC_MODULES = ["bitflags::iter", "std::os::fd", "std::os::unix::process", "std::sync::atomic", "std::sync::mpsc"]


def variant(value: Json) -> tuple[str, Json]:
    """The name and content of an enum's value, as serde writes it."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def bracketed(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


class Library:
    def __init__(self, json: Json) -> None:
        self.json = json
        self.root = self.item(json["root"])

    def item(self, number: int) -> Json:
        return self.json["index"][str(number)]

    def defined_at(self, number: int) -> tuple[str, ...]:
        return tuple(self.json["paths"][str(number)]["path"])

    def exports(self, module: Json, prefix: str) -> Iterator[tuple[str, int]]:
        """Each path under which something is public, and its id."""
        for number in module["inner"]["module"]["items"]:
            name, use = self.item(number)["name"], self.item(number)["inner"].get("use")
            if use:
                name, number = use["name"], use["id"]
            path = prefix if use and use["is_glob"] else f"{prefix}::{name}"
            if str(number) in self.json["index"] and "module" in self.item(number)["inner"]:
                yield from self.exports(self.item(number), path)
            else:
                yield path, number


@dataclass(frozen=True)
class Printer:
    """Spells types as another crate must."""

    library: Library
    public_paths: dict[tuple[str, ...], str]
    self_type: str = "Self"
    elided: str = "'_"

    def name(self, number: int) -> str:
        defined = self.library.defined_at(number)
        if defined in self.public_paths:
            return self.public_paths[defined]
        path = ("std", *defined[1:]) if defined[0] in ("core", "alloc") else defined
        default = "::".join(path[: 2 if path[0] == "std" else 1])
        return next((it for it in PUBLIC_MODULES if "::".join(path).startswith(it)), default) + "::" + path[-1]

    def path(self, path: Json, more: list[str] | None = None) -> str:
        name = self.name(path["id"])
        kind, args = variant(path["args"] or {"angle_bracketed": {"args": [], "constraints": []}})
        if kind == "parenthesized":
            return name + self.callable(args["inputs"], args["output"])
        parts = [self.argument(it) for it in args["args"]]
        parts += [f"{it['name']} = {self.argument(it['binding']['equality'])}" for it in args["constraints"]]
        return name + bracketed(parts + (more or []))

    def callable(self, inputs: list[Json], output: Json) -> str:
        inner = replace(self, elided="'_")
        return f"({', '.join(map(inner.type, inputs))})" + (f" -> {inner.type(output)}" if output else "")

    def lifetime(self, name: str | None) -> str:
        return self.elided if name is None or name == "'_" else name

    def argument(self, argument: Json) -> str:
        kind, it = variant(argument)
        return self.lifetime(it) if kind == "lifetime" else self.type(it) if kind == "type" else str(it["expr"])

    def bound(self, bound: Json) -> str:
        kind, it = variant(bound)
        if kind == "trait_bound":
            binder = f"for{bracketed(self.parameters(it['generic_params']))} " if it["generic_params"] else ""
            return binder + ("?" if it["modifier"] == "maybe" else "") + self.path(it["trait"])
        if kind == "use":
            return f"use<{', '.join(self.lifetime(variant(name)[1]) for name in it)}>"
        return self.lifetime(it)

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(map(self.bound, bounds))

    def type(self, value: Json) -> str:
        match variant(value):
            case "resolved_path", it:
                return self.path(it)
            case "generic", "Self":
                return self.self_type
            case "primitive", "never":
                return "!"
            case "generic" | "primitive", it:
                return str(it)
            case "tuple", it:
                return f"({''.join(f'{self.type(part)}, ' for part in it)})"
            case "slice", it:
                return f"[{self.type(it)}]"
            case "array", it:
                return f"[{self.type(it['type'])}; {it['len']}]"
            case "borrowed_ref", it:
                return f"&{self.lifetime(it['lifetime'])} {'mut ' * it['is_mutable']}{self.type(it['type'])}"
            case "raw_pointer", it:
                return f"*{'mut' if it['is_mutable'] else 'const'} {self.type(it['type'])}"
            case "impl_trait", it:
                return f"(impl {self.bounds(it)})"
            case "dyn_trait", it:
                lifetimes = [self.lifetime(it["lifetime"])] if it["lifetime"] else []
                return f"(dyn {' + '.join([self.path(part['trait']) for part in it['traits']] + lifetimes)})"
            case "function_pointer", it:
                return "fn" + self.callable([part for _, part in it["sig"]["inputs"]], it["sig"]["output"])
            case "qualified_path", it:
                return f"<{self.type(it['self_type'])} as {self.path(it['trait'])}>::{it['name']}"
        raise NotImplementedError(f"the type {value}")

    def parameters(self, parameters: list[Json]) -> list[str]:
        declared = []
        for parameter in parameters:
            name, (kind, it) = parameter["name"], variant(parameter["kind"])
            if kind == "lifetime":
                declared.append(f"{name}: {' + '.join(it['outlives'])}" if it["outlives"] else name)
            elif kind == "const":
                declared.append(f"const {name}: {self.type(it['type'])}")
            elif not it["is_synthetic"]:
                declared.append(f"{name}: {self.bounds(it['bounds'])}")
        return declared

    def header(self, generics: list[Json], inputs: list[str], output: str, lifetime: str = "") -> str:
        """What follows a function's name. Its arguments are a0, a1 and so on."""
        parameters = [lifetime] * bool(lifetime) + [it for some in generics for it in self.parameters(some["params"])]
        parameters.sort(key=lambda it: not it.startswith("'"))
        predicates = [it["bound_predicate"] for some in generics for it in some["where_predicates"]]
        clause = ", ".join(f"{self.type(it['type'])}: {self.bounds(it['bounds'])}" for it in predicates)
        arguments = ", ".join(f"a{i}: {it}" for i, it in enumerate(inputs))
        return f"{bracketed(parameters)}({arguments}) -> {output}" + (f" where {clause}" if clause else "")


def function(printer: Printer, path: str, item: Json, outer: list[Json]) -> str:
    signature, generics = item["sig"], [*outer, item["generics"]]
    inputs = [printer.type(it) for _, it in signature["inputs"]]
    # Outside an impl, a result's elided lifetimes no longer default to that of `self`.
    if inputs and signature["inputs"][0][0] == "self" and inputs[0].startswith("&'_"):
        inputs[0] = inputs[0].replace("'_", "'this", 1)
        printer = replace(printer, elided="'this")
    output = printer.type(signature["output"]) if signature["output"] else "()"
    types = [
        it["name"] for it in item["generics"]["params"] if not it["kind"].get("type", {}).get("is_synthetic", True)
    ]
    call = f"{path}{'::' * bool(types)}{bracketed(types)}({', '.join(f'a{i}' for i in range(len(inputs)))})"
    body = f"unsafe {{ {call} }}" if item["header"]["is_unsafe"] else call
    header = printer.header(generics, inputs, output, "'this, 'any")
    return f"{'const ' * item['header']['is_const']}fn f{header} {{ {body} }}"


def is_exhaustive(item: Json) -> bool:
    return "non_exhaustive" not in str(item["attrs"])


def fields(printer: Printer, path: str, owner: str, item: Json, generics: Json) -> Iterator[str]:
    """Reads each public field of a struct or variant, and builds one if that is allowed."""
    kind, it = variant(variant(item["inner"])[1]["kind"])
    numbers = it["fields"] if isinstance(it, dict) else it or []
    public = [printer.library.item(number) for number in numbers if number is not None]
    types = [printer.type(field["inner"]["struct_field"]) for field in public]
    for field, field_type in zip(public, types, strict=True):
        header = printer.header([generics], [f"&{owner}"], f"*const {field_type}")
        yield f"fn f{header} {{ match a0 {{ {path} {{ {field['name']}: it, .. }} => &raw const *it, _ => loop {{}} }} }}"
    if is_exhaustive(item) and len(public) == len(numbers) and not (isinstance(it, dict) and it["has_stripped_fields"]):
        if isinstance(it, dict):
            values = " { " + ", ".join(f"{field['name']}: a{i}" for i, field in enumerate(public)) + " }"
        else:
            values = f"({', '.join(f'a{i}' for i in range(len(public)))})" * (kind == "tuple")
        yield f"fn f{printer.header([generics], types, owner)} {{ {path}{values} }}"


def implementation(printer: Printer, impl: Json, declared: Json) -> Iterator[str]:
    if impl["blanket_impl"] or impl["is_negative"]:
        return
    named = replace(printer, elided="'any")
    owner, generics = named.type(impl["for"]), impl["generics"]
    if impl["is_synthetic"]:
        # The impl of an auto trait leaves out the bounds that the type was declared with.
        generics = {**declared, "where_predicates": declared["where_predicates"] + generics["where_predicates"]}
    items = [printer.library.item(number) for number in impl["items"]]
    if not impl["trait"]:
        printer = replace(printer, self_type=owner)
        for item in items:
            path, (kind, it) = f"<{owner}>::{item['name']}", variant(item["inner"])
            if kind == "function":
                yield function(printer, path, it, [generics])
            else:
                constant = replace(printer, elided=STATIC).type(it["type"])
                yield f"const fn f{printer.header([generics], [], constant, named.elided)} {{ {path} }}"
    elif printer.library.defined_at(impl["trait"]["id"])[-1] not in UNNAMEABLE:
        named = replace(named, self_type=owner)
        types = [(it["name"], it["inner"]["assoc_type"]["type"]) for it in items if "assoc_type" in it["inner"]]
        trait = named.path(impl["trait"], [f"{name} = {named.type(it)}" for name, it in types])
        yield f"fn f{named.header([generics], [owner], f'impl {trait}', named.elided)} {{ a0 }}"


def trait(printer: Printer, path: str, item: Json) -> Iterator[str]:
    """Implements it with the required methods alone and with all of them, so none may be added or changed."""
    methods: dict[str, bool] = {}
    for method in map(printer.library.item, item["items"]):
        it = method["inner"]["function"]
        inputs = [printer.type(part) for _, part in it["sig"]["inputs"]]
        header = printer.header([it["generics"]], inputs, printer.type(it["sig"]["output"] or {"tuple": []}))
        if inputs and it["sig"]["inputs"][0][0] == "self":
            header = header.replace("a0:", "self:", 1)
        methods[f"fn {method['name']}{header} {{ loop {{}} }}"] = it["has_body"]
    yield f"struct It; impl {path} for It {{ {' '.join(methods)} }}"
    yield f"struct It; impl {path} for It {{ {' '.join(it for it, has_body in methods.items() if not has_body)} }}"
    yield f"fn f(a0: impl {path}) -> impl Sized + {printer.bounds(item['bounds'])} {{ a0 }}"
    if item["is_dyn_compatible"]:
        yield f"fn f(_: &dyn {path}) {{}}"


def uses(printer: Printer, path: str, item: Json) -> Iterator[str]:
    kind, it = variant(item["inner"])
    if kind == "function":
        yield function(printer, path, it, [])
    elif kind in ("constant", "static"):
        yield f"const fn f() -> {replace(printer, elided=STATIC).type(it['type'])} {{ {path} }}"
    elif kind == "trait":
        yield from trait(printer, path, it)
    elif kind in ("struct", "enum", "type_alias"):
        generics = it["generics"]
        owner = path + bracketed([parameter["name"] for parameter in generics["params"]])
        printer = replace(printer, self_type=owner)
        if kind == "type_alias":
            yield f"fn f{printer.header([generics], [owner], printer.type(it['type']))} {{ a0 }}"
        elif kind == "struct":
            yield from fields(printer, path, owner, item, generics)
        else:
            variants = [printer.library.item(number) for number in it["variants"]]
            for one in variants:
                yield from fields(printer, f"{path}::{one['name']}", owner, one, generics)
                if discriminant := one["inner"]["variant"]["discriminant"]:
                    yield f"assert!({path}::{one['name']} as i128 == {discriminant['value']});"
            arms = [f"{path}::{one['name']} {{ .. }}" for one in variants] + ["_"] * (not is_exhaustive(item))
            yield f"fn f{printer.header([generics], [owner], '()')} {{ match a0 {{ {' | '.join(arms)} => () }} }}"
        for number in it.get("impls", []):
            yield from implementation(printer, printer.library.item(number)["inner"]["impl"], generics)
    else:
        raise NotImplementedError(f"{path}, which is a {kind}")


def client(documents: list[Json]) -> list[str]:
    """The lines of the crate's lib.rs."""
    libraries = [Library(document) for document in documents]
    exports = [(it, path, number) for it in libraries for path, number in it.exports(it.root, it.root["name"])]
    public_paths = {library.defined_at(number): path for library, path, number in exports}
    lines = ["#![allow(warnings)]"]
    for library, path, number in exports:
        lines.append(f"use {path} as _;")
        if str(number) in library.json["index"]:
            printer = Printer(library, public_paths)
            lines += [f"const _: () = {{ {use} }};" for use in uses(printer, path, library.item(number))]
    return lines

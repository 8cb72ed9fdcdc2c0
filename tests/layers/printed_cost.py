"""Evaluates the ``Cost:`` paragraph of a layer's docstring, which the manual prints.

The cost is the sum of the paragraph's terms, and other words are ignored:

- A term is a ``formula``, or "that of `Layer`" at the same settings, where a setting may stand for the layer.
- "less" or "``factor`` times" may come before a term, and "if ``condition``" or "unless ``condition``" after it.
- ``M = value`` defines a name. In ``Mh, Mw = value``, a single number stands for both.

Formulas are Python over H, W, C and the settings, except that a space multiplies and ^ raises to a power.
"""

import inspect
import keyword
import re

import attnlayers as al

DEFINITION = re.compile(r"``([\w', ]+) = ([^`]+)``")
TERM = re.compile(
    r"(?P<less>less )?(?:``(?P<factor>[^`]+)`` times )?(?:that of `(?P<part>\w+)`|``(?P<formula>[^`]+)``)"
    r"(?: multiply-adds)?(?: (?P<word>if|unless) ``(?P<condition>[^`]+)``)?"
)


def printed_cost(layer, height, width, dim, **settings):
    paragraph = " ".join(re.search(r"^Cost:(.*?)(\n\n|\Z)", inspect.getdoc(layer), re.DOTALL | re.MULTILINE)[1].split())
    settings = {name: each.default for name, each in inspect.signature(layer).parameters.items()} | settings
    names = settings | {"H": height, "W": width, "C": dim}
    for left, right in DEFINITION.findall(paragraph):
        targets, value = _as_python(left).split(", "), eval(_as_python(right), names)
        names |= zip(targets, value if isinstance(value, tuple) else [value] * len(targets), strict=True)

    total = 0
    for term in TERM.finditer(DEFINITION.sub("", paragraph)):
        if term["condition"] and bool(eval(_as_python(term["condition"]), names)) != (term["word"] == "if"):
            continue
        if term["part"]:
            part = settings.get(term["part"]) or getattr(al, term["part"])
            cost = printed_cost(part, height, width, **settings | {"dim": dim})
        else:
            cost = eval(_as_python(term["formula"]), names)
        total += (-1 if term["less"] else 1) * eval(_as_python(term["factor"] or "1"), names) * cost
    return total


def _as_python(formula):
    def joined(match):
        return match[0] if any(map(keyword.iskeyword, match.groups())) else f"{match[1]} * "

    return re.sub(r"(\w+|\)) (?=(\w+|\())", joined, formula.replace("^", "**").replace("'", "_"))

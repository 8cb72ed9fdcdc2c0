"""The open registry of models: their names, their settings, and building one by name.

Our own families register as anyone else's do. They are imported on first use, since some bring timm along.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from torch import nn

from ..checks import check_choice, suggest
from ..layers.slots import load_installed_plugins
from .base import ModelWithSettings, class_name

AnyClass = TypeVar("AnyClass", bound=type[nn.Module])
Settings = dict[str, Any]
Variants = Mapping[str, Mapping[str, Any]]

_FACTORY = ("device", "dtype")  # constructor arguments that are no settings
_ARGUMENTS = "_attnlayers_settings"
_PLUGIN_ADVICE = "; to use a model of your own, import the file that registers it, or name that file with --plugin"


class Architecture(NamedTuple):
    name: str
    kind: type[nn.Module]
    variants: Variants

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.kind.__init__).parameters.items())[1:])

    def defaults(self) -> Settings:
        """Each named setting, with ``inspect.Parameter.empty`` where it has no default."""
        named = (each for each in self.parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
        return {each.name: each.default for each in named if each.name not in _FACTORY}

    def build(self, settings: Mapping[str, Any]) -> nn.Module:
        defaults = self.defaults()
        if not any(each.kind == each.VAR_KEYWORD for each in self.parameters.values()):
            for key in settings:
                check_choice(f"{self.name} setting", key, self.parameters)
        for key in (key for key, value in defaults.items() if value is inspect.Parameter.empty and key not in settings):
            raise ValueError(f"the setting {key!r} is missing")
        # JSON and TOML have no tuples, so a list becomes one where the default is a tuple.
        are_tuples = {
            key for key, value in settings.items() if type(value) is list and type(defaults.get(key)) is tuple
        }
        return self.kind(**{key: tuple(value) if key in are_tuples else value for key, value in settings.items()})


_architectures: dict[str, Architecture] = {}


@overload
def register_model(name: AnyClass, /) -> AnyClass: ...
@overload
def register_model(name: str, /, *, variants: Variants | None = None) -> Callable[[AnyClass], AnyClass]: ...
def register_model(name: Any, /, *, variants: Variants | None = None) -> Any:
    """Register a class, so that it works with `create_model`, recipes, saving, the Hub and every command.

    The class is a plain ``nn.Module``. Its constructor's arguments are its settings, and are saved with its weights,
    so they must be numbers, strings, booleans, None, or lists and dictionaries of those. An argument that you add
    later needs a default, which older files then get.

    Args:
        name: What `create_model`, recipes and saved models call it. Used bare, the decorator takes the class's name.
        variants: Names for `create_model`, each with the settings that it changes.

    Returns:
        The decorator, which returns the class itself.

    Raises:
        ValueError: If another class has the name, or the constructor has arguments that cannot be named.

    Examples:
        >>> @register_model("one-convolution")
        ... class OneConvolution(nn.Sequential):
        ...     def __init__(self, scale: int = 2):
        ...         super().__init__(nn.Conv2d(3, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale))
        >>> create_model("one-convolution", scale=3)[1]
        PixelShuffle(upscale_factor=3)
    """
    if isinstance(name, type):
        return register_model(name.__name__)(name)

    def register(kind: AnyClass) -> AnyClass:
        architecture = Architecture(name, kind, variants or {name: {}})
        _check_registration(architecture)
        _record_arguments(kind)
        _architectures[name] = architecture
        return kind

    return register


def at_each_scale(families: Variants) -> Variants:
    """Variants such as ``hat-s-x2``, for the scales 2, 3 and 4."""
    return {
        f"{name}-x{scale}": {**settings, "scale": scale} for name, settings in families.items() for scale in (2, 3, 4)
    }


def create_model(name: str, /, **overrides: Any) -> nn.Module:
    """Create a registered model with random weights.

    Args:
        name: One of the names that `list_models` returns.
        overrides: Constructor arguments, which replace those of the named variant.

    Returns:
        The model, in training mode.

    Raises:
        ValueError: If the name or a setting is unknown, or a setting's value is not valid.

    Examples:
        >>> create_model("mlaan-x2", depth=12).scale
        2
    """
    for architecture in architectures(likely=name):
        if name in architecture.variants:
            return architecture.build({**architecture.variants[name], **overrides})
    raise ValueError(f"unknown model {name!r}; {suggest(name, variant_names())}{_PLUGIN_ADVICE}")


def variant_names(pattern: str = "*") -> list[str]:
    ordered = sorted(architectures(), key=lambda each: each.name.lower())
    return [name for each in ordered for name in each.variants if fnmatchcase(name, pattern)]


def architecture_named(name: object) -> Architecture:
    for architecture in architectures(likely=str(name)):
        if architecture.name == name:
            return architecture
    raise ValueError(f"unknown architecture {name!r}; {suggest(name, _architectures)}{_PLUGIN_ADVICE}")


def architecture_of(kind: type) -> Architecture | None:
    return next((each for each in _architectures.values() if class_name(each.kind) == class_name(kind)), None)


def settings_of(model: nn.Module) -> Settings | None:
    """The arguments that a model was built with, or None if its own class is not registered."""
    return vars(model).get(_ARGUMENTS)


def architectures(likely: str = "") -> list[Architecture]:
    """Return the registered architectures. If ``likely`` names one, the other families may be left unimported."""
    load_installed_plugins()
    if (module := likely.partition("-")[0].lower()) in _own_modules():
        import_module(f".{module}", __package__)
    if not any(likely in (each.name, *each.variants) for each in _architectures.values()):
        for module in _own_modules():
            import_module(f".{module}", __package__)
    return list(_architectures.values())


@cache
def _own_modules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]


def _check_registration(new: Architecture) -> None:
    if not isinstance(new.kind, type) or not issubclass(new.kind, nn.Module):
        raise TypeError(f"register_model decorates a subclass of torch.nn.Module, not {new.kind!r}")
    names = {new.name, *new.variants}
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
            raise ValueError(f"a model's name is made of letters, digits and the signs _ . + -, unlike {name!r}")
        if (module := name.partition("-")[0].lower()) in _own_modules():
            import_module(f".{module}", __package__)
    for other in _architectures.values():
        if (taken := names & {other.name, *other.variants}) and class_name(other.kind) != class_name(new.kind):
            raise ValueError(f"the name {taken.pop()!r} belongs to {class_name(other.kind)}")
    has_own_constructor = new.kind.__init__ is not nn.Module.__init__
    if has_own_constructor and any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in new.parameters.values()):
        raise ValueError(f"{new.kind.__name__} takes arguments that have no name, so they cannot be saved")


def _record_arguments(kind: type[nn.Module]) -> None:
    """Wrap the constructor, so that each instance knows its settings without the class stating them again."""
    construct, signature = kind.__init__, inspect.signature(kind.__init__)

    @wraps(construct)
    def recording(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
        bound = signature.bind(self, *arguments, **keywords)
        bound.apply_defaults()
        settings: Settings = {}
        for name, value in list(bound.arguments.items())[1:]:
            if signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD:
                settings |= value
            elif signature.parameters[name].kind != inspect.Parameter.VAR_POSITIONAL:  # nn.Module's own has *args
                settings[name] = value
        settings = {name: with_lists(value) for name, value in settings.items() if name not in _FACTORY}
        if type(self) is kind:
            vars(self)[_ARGUMENTS] = settings
        if isinstance(self, ModelWithSettings):  # a base class's constructor runs later, so its settings win
            vars(self).update(settings=settings, _family=kind)
        construct(self, *arguments, **keywords)

    kind.__init__ = recording  # type: ignore[method-assign]


def with_lists(value: Any) -> Any:
    """A copy of a setting, with lists for its tuples, as it will come back from a file."""
    if isinstance(value, dict):
        return {key: with_lists(each) for key, each in value.items()}
    return [with_lists(each) for each in value] if isinstance(value, list | tuple) else value

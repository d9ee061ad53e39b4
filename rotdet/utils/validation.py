"""Validates parsed YAML or JSON against settings dataclasses, and formats the errors."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rotdet.utils.errors import SettingError, suggest_name

STRICT_KEYS = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


@cache
def _get_adapter(settings_class: type) -> TypeAdapter[Any]:
    # TypeAdapter accepts no config for a bare dataclass.
    return TypeAdapter(tuple[settings_class], config=STRICT_KEYS)  # type: ignore[valid-type]


def validate_settings[Settings](settings_class: type[Settings], tree: Any, *section: str) -> Settings:
    """Return tree as a settings_class. A ``SettingError`` has the full dotted key, prefixed with section."""
    try:
        return _get_adapter(settings_class).validate_python([_normalize_tree(tree, settings_class)])[0]  # type: ignore[arg-type]
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
    keys = [key for key in error["loc"] if isinstance(key, str)]
    dotted_key = ".".join([*section, *keys])
    if isinstance(cause := error.get("ctx", {}).get("error"), SettingError):
        raise SettingError(f"{dotted_key}.{cause.key}".lstrip("."), cause.reason)
    if error["type"] == "unexpected_keyword_argument":
        owner: Any = settings_class
        for key in keys[:-1]:
            owner = get_type_hints(owner)[key]
        raise SettingError(dotted_key, f"is not a setting: {suggest_name(keys[-1], [f.name for f in fields(owner)])}")
    expectation = error["msg"].removeprefix("Input ").replace("valid tuple", "list").split(", unable")[0]
    raise SettingError(dotted_key, f"{expectation}, got {str(error['input'])[:80]!r}")


def _normalize_tree(tree: Any, annotation: Any) -> Any:
    """Accept a scalar for a list, as in ``train: train``, an empty section, and a choice in any letter case."""
    if is_dataclass(annotation) and isinstance(tree, dict | None):
        hints = get_type_hints(annotation)
        return {key: _normalize_tree(value, hints.get(key)) for key, value in (tree or {}).items()}
    if get_origin(annotation) is Literal and isinstance(tree, str):
        return next((choice for choice in get_args(annotation) if choice == tree.lower()), tree)
    is_list = any(get_origin(option) is tuple for option in (annotation, *get_args(annotation)))
    return [tree] if is_list and isinstance(tree, str | int | float) else tree

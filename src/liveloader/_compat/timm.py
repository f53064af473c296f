"""timm's private names. If one changes, the step that needed it runs as written."""


def level_kind(function_name: str) -> str:
    """Return "shear" for the full name of timm's `_shear_level_to_arg`, and so on."""
    return function_name.removeprefix("timm.data.auto_augment._").removesuffix("_level_to_arg")

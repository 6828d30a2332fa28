import re

from scripts import layer_reference
from tests.conformance import translate_commands, translate_layers


def test_the_layer_reference_is_current():
    written = layer_reference.PAGE.read_text(encoding="utf-8")

    assert written == layer_reference.render(), "Run `python -m scripts.layer_reference`."


def test_the_guide_for_ccv_users_covers_all_80_constructors_and_the_commands():
    def translated(module):
        members = vars(module).items()
        own = (name for name, x in members if getattr(x, "__module__", "") == module.__name__)
        return {name for name in own if not name.startswith("_")}

    constructors = translated(translate_layers) | set(translate_layers.DIRECT)
    commands = translated(translate_commands) - {"torchvision_roi_align"}
    guide = layer_reference.PAGE.with_name("from-ccv.md").read_text(encoding="utf-8")
    first_columns = " ".join(re.findall(r"(?m)^\| ([^|]*)", guide))

    assert len(constructors) == 80
    assert constructors | commands <= set(re.findall(r"`(\w+)", first_columns))

import re
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs" / "files.md"


def test_the_guides_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)

    exec("\n".join(blocks), {})

    written = {"model.safetensors", "run", "ccv.sqlite3", "model.jaxexport"}
    assert written <= {path.name for path in tmp_path.iterdir()}

"""The notebooks as they are saved. `make notebooks` runs them."""

import json
import pathlib
import re

import pytest

FOLDER = pathlib.Path(__file__).parents[1] / "notebooks"
every_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


def cells(path, kind):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


@every_notebook
def test_it_is_saved_with_the_clean_outputs_of_one_whole_run(path):
    code = cells(path, "code")
    outputs = [output for cell in code for output in cell["outputs"]]
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    texts = [x.get("text") or x.get("data", {}).get("text/plain", "") for x in outputs]

    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert {"image/png"} <= kinds <= {"image/png", "text/html", "text/plain"}
    assert [x for x in outputs if x["output_type"] == "error" or x.get("name") == "stderr"] == []
    assert re.findall(r"(?<![\w.])/\w+/\S+", "".join(map("".join, texts))) == []


@every_notebook
def test_links_lead_to_files(path):
    text = "".join("".join(cell["source"]) for cell in cells(path, "markdown"))
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+)", text)
    assert [target for target in targets if not (FOLDER / target).exists()] == []

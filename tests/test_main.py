import re
from pathlib import Path

import jax
import pytest

import ccvjax as cx
from ccvjax.__main__ import main
from tests.io.support import assert_same, finished, python, random, row, write_store

CODECS = Path(__file__).parent / "conformance" / "data" / "checkpoints" / "codecs.sqlite3"


def table(output):
    return [re.split(r"  +", line) for line in output.splitlines()]


def test_inspect_lists_shapes_types_codecs_and_sizes(capsys):
    main(["inspect", str(CODECS)])

    rows = table(capsys.readouterr().out)
    assert ["q4p", "[23, 27]", "float16", "q4p", "379 bytes"] in rows
    assert ["raw_external", "[5, 7]", "float32", "none, external", "140 bytes"] in rows
    assert rows[-1][0].startswith("13 tensors, 5,611 elements")


def test_inspect_shows_odd_names_as_text_and_fails_on_what_cannot_be_read(tmp_path, capsys):
    rows = [row("__net__[bold] é\x1b[2J\n", random(2)), row("b", random(2), codec=0xF7217)]

    with pytest.raises(SystemExit, match='tensor "b": its codec fpzip cannot be read'):
        main(["inspect", str(write_store(tmp_path / "a.ckpt", rows))])

    listed = table(capsys.readouterr().out)
    assert [r"__net__[bold] é\x1b[2J\n", "[2]", "float32", "none", "8 bytes"] in listed
    assert ["b", "[2]", "float32", "fpzip", "8 bytes"] in listed


def test_convert_goes_both_ways(tmp_path):
    there, back = tmp_path / "a.safetensors", tmp_path / "a.sqlite3"

    main(["convert", str(CODECS), str(there)])
    main(["convert", str(there), str(back), "--only", "q*", "--only", "zip", "--skip", "*_*"])

    expected = cx.load(CODECS.with_suffix(".safetensors"))
    assert_same(cx.load(there), expected)
    assert_same(cx.load(back), {x: expected[x] for x in ("q4p", "q5p", "q6p", "q7p", "q8p", "zip")})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent.sqlite3"], "No such file.*absent.sqlite3"),
        (["inspect", __file__], "neither safetensors nor"),
        (["convert", str(CODECS), "out"], "must end in .safetensors or .sqlite3"),
    ],
)
def test_an_error_is_a_message_and_no_traceback(arguments, message):
    with pytest.raises(SystemExit, match=f"^ccvjax: .*{message}"):
        main(arguments)


def test_info_runs_as_a_module_and_leaves_orbax_unimported():
    output = finished(python("-X", "importtime", "-m", "ccvjax", "info"))

    rows = table(output)
    assert ["jax", jax.__version__] in rows and ["cpu:0", "cpu", "reference, xla"] in rows
    assert "ccvjax.io.folder" in output and "orbax.checkpoint" not in output

"""One test for each recorded layer case. README.md describes the files."""

import jax
import numpy as np
import pytest

from tests.conformance import translate_commands, translate_layers
from tests.conformance.cases import Call, data_folder, read

FOLDER = data_folder("layers")
PATHS = sorted(FOLDER.glob("*.safetensors"))
if not PATHS:
    raise FileNotFoundError(f"There are no conformance cases in {FOLDER}.")


def translated(call):
    name, arguments = call.case["layer"], call.case["args"]
    if name in translate_layers.DIRECT:
        return call.run(translate_layers.DIRECT[name](**arguments))
    module = translate_layers if hasattr(translate_layers, name) else translate_commands
    return getattr(module, name)(call, **arguments)


def compute(case, given, wanted):
    """Every tensor that a case may expect, and the gradients of those listed in `wanted`."""

    def objective(varied):
        inputs, params, state = (
            [x for _, x in sorted({**given.get(kind, {}), **varied.get(kind, {})}.items())]
            for kind in ("input", "param", "state")
        )
        call = Call(case, inputs, params, state)
        outputs = jax.tree.leaves(translated(call))
        total = sum(((outputs[i] * c).sum() for i, c in given.get("cotangent", {}).items()), 0.0)
        return total, {"output": outputs, "new_state": call.state}

    varied = {kind: {i: given[kind][i] for i in indices} for kind, indices in wanted.items()}
    gradients, results = jax.grad(objective, has_aux=True)(varied)
    return results | {f"grad_{kind}": tensors for kind, tensors in gradients.items()}


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_case(path):
    case, tensors = read(path)
    kinds = ("output", "new_state", "grad_input", "grad_param")
    expected = {kind: tensors.pop(kind, {}) for kind in kinds}
    wanted = {kind: list(expected[f"grad_{kind}"]) for kind in ("input", "param")}
    assert any(expected.values())

    # Accelerators round the operands of float32 products unless told not to.
    with jax.default_matmul_precision("highest"):
        results = jax.jit(lambda given: compute(case, given, wanted))(tensors)

    for kind, recorded in expected.items():
        for index, value in recorded.items():
            name, actual = f"{kind}.{index}", np.array(results[kind][index])
            assert (name, actual.shape, actual.dtype) == (name, value.shape, value.dtype)
            if case["layer"] == "nms" and name == "output.0":
                # The coordinates of an unused slot are unspecified.
                unused = value[..., 0] == np.finfo(np.float32).min
                actual[unused, 1:] = value[unused, 1:]
            if np.issubdtype(value.dtype, np.integer):
                np.testing.assert_array_equal(actual, value, name)
            elif case["layer"] == "lssc_decompress":
                np.testing.assert_array_max_ulp(actual, value, 1)
            else:
                np.testing.assert_allclose(actual, value, rtol=1e-4, atol=1e-4, err_msg=name)

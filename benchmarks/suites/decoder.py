"""One training step of a decoder."""

from collections.abc import Iterator

import jax
import torch

from benchmarks import peers
from benchmarks.harness import OURS, Case
from benchmarks.networks import Decoder

SIZES = [Decoder(3, 192, 5000, 2), Decoder(4, 256, 32000, 2), Decoder(6, 512, 16000, 1)]


def cases() -> Iterator[Case]:
    for size in SIZES:
        x, y = size.data()
        program = peers.compile_ours(size.ours(), x)
        state = program.init(jax.random.key(0))
        tensors = torch.tensor(x).long(), torch.tensor(y).long()
        contenders = {
            "flax": peers.flax_step(size.flax(), state.variables, x, y),
            "torch": peers.torch_step(size.torch(state.params), *tensors),
            "torch.compile": peers.torch_step(size.torch(state.params), *tensors, compiled=True),
        }
        yield Case(str(size), {OURS: peers.our_step(program, state, x, y), **contenders})

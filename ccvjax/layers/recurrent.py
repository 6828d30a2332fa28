"""Layers that carry a state along a sequence."""

import math
from typing import ClassVar

from jaxtyping import Array, Float, Int

from ccvjax import context
from ccvjax.layers.base import Layer, uniform
from ccvjax.ops.arrays import as_array
from ccvjax.ops.delta_rule.entry import gated_delta
from ccvjax.ops.recurrence.entry import LSTMState, LSTMWeights, lstm

__all__ = ["LSTM", "GatedDelta"]


class LSTMWeight(Layer):
    """Holds one kernel of an `LSTM` and its bias, under the names that other layers use."""

    shape: tuple[int, int]
    use_bias: bool
    bound: float

    def forward(self) -> tuple[Array, Array | None]:
        init = uniform(self.bound)
        kernel = self.weight("kernel", init, self.shape)
        return kernel, self.weight("bias", init, self.shape[1:]) if self.use_bias else None


class LSTM(Layer):
    """A stack of LSTM layers with the maths of `ops.lstm`, which are cuDNN's and PyTorch's.

    Called as `layer(x, lengths=None, state=None)`, it gives the last layer's sequence, or with
    `return_state=True` the pair `(sequence, (h, c))`. `x` is `[batch, time, inputs]`, or
    `[time, batch, inputs]` without `batch_first`; `[time, inputs]` is a batch of one. `proj_size`
    projects `h` to that width, and `dropout` acts between layers in training.

    ccv has one packed parameter, and neither takes nor returns a state. Here PyTorch's
    `weight_ih_l0` is the transpose of `ih_l0/kernel` and its `bias_hh_l1_reverse` is
    `hh_l1_reverse/bias`; the projection is `hr_l0/kernel`. All start uniform on ±1/√hidden_size.
    """

    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    batch_first: bool = True
    use_bias: bool = True
    proj_size: int = 0
    dropout: float = 0.0
    return_state: bool = False

    def check(self) -> None:
        self.require_positive("hidden_size", "num_layers")
        self.require(
            self.proj_size in range(self.hidden_size + 1), "proj_size", "from 0 to hidden_size"
        )
        self.require(0 <= self.dropout < 1, "dropout", "in [0, 1)")

    def forward(
        self,
        x: Float[Array, "*steps inputs"],
        lengths: Int[Array, " batch"] | None = None,
        state: tuple[Array, Array] | None = None,
    ) -> Array | tuple[Array, LSTMState]:
        if x.ndim not in (2, 3):
            order = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(f"The input needs the axes [{order}, inputs] or [time, inputs].")
        if isinstance(lengths, tuple) and state is None and as_array(lengths[0]).ndim == 3:
            raise TypeError("The second input is the lengths. Pass a state as state=(h, c).")
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)
        drops = self.dropout and self.num_layers > 1 and context.is_training()
        y, state = lstm(
            self.cast(x),
            _lstm_weights(self, x.shape[2]),
            state,
            lengths=lengths,
            bidirectional=self.bidirectional,
            dropout=self.dropout if drops else 0.0,
            key=self.make_rng("dropout") if drops else None,
        )
        y = y if self.batch_first else y.swapaxes(0, 1)
        return (y, state) if self.return_state else y


def _lstm_weights(layer: LSTM, inputs: int) -> list[LSTMWeights]:
    hidden, outputs = layer.hidden_size, layer.proj_size or layer.hidden_size
    suffixes = ("", "_reverse") if layer.bidirectional else ("",)

    def held(name: str, shape: tuple[int, int], use_bias: bool) -> tuple[Array, Array | None]:
        return LSTMWeight(shape, use_bias, 1 / math.sqrt(hidden), name=name)()

    weights = []
    for depth in range(layer.num_layers):
        for cell in (f"l{depth}{suffix}" for suffix in suffixes):
            input_kernel, input_bias = held(f"ih_{cell}", (inputs, 4 * hidden), layer.use_bias)
            hidden_kernel, hidden_bias = held(f"hh_{cell}", (outputs, 4 * hidden), layer.use_bias)
            projects = outputs != hidden
            projection = held(f"hr_{cell}", (hidden, outputs), False)[0] if projects else None
            weights.append(
                LSTMWeights(input_kernel, hidden_kernel, input_bias, hidden_bias, projection)
            )
        inputs = len(suffixes) * outputs
    return weights


class GatedDelta(Layer):
    """The gated delta rule of `ops.gated_delta`: `(q, k, v, decay, beta, state)` → `(y, states)`.

    The state may be left out, to start from zero. A compute type applies to `v` and so to `y`:
    the decay and the state are never rounded to it. ccv has no gradient for this layer.
    """

    log_decay: bool = True
    state_checkpoint_count: int = 0

    converts_inputs: ClassVar[bool] = False

    def check(self) -> None:
        count = self.state_checkpoint_count
        self.require(isinstance(count, int) and count >= 0, "state_checkpoint_count", "0 or more")

    def forward(
        self, q: Array, k: Array, v: Array, decay: Array, beta: Array, state: Array | None = None
    ) -> tuple[Array, Array]:
        count = self.state_checkpoint_count
        return gated_delta(
            q,
            k,
            self.cast(v),
            decay,
            beta,
            state,
            log_decay=self.log_decay,
            state_checkpoint_count=count,
        )

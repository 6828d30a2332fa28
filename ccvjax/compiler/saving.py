"""Applies a program's memory options to a function that is about to be differentiated."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ccvjax.compiler import packing
from ccvjax.compiler.network import Network
from ccvjax.compiler.ordering import Ordering
from ccvjax.compiler.recomputation import Recomputation
from ccvjax.compiler.scopes import layer_finder
from ccvjax.compiler.traces import rewritten


@dataclasses.dataclass(frozen=True)
class Saving:
    """These change what is kept for the backward pass, and never a forward result."""

    compression: bool = False
    reduction: bool = False
    recomputation: Recomputation | None = None

    def applied(self, function: Callable[..., Any], network: Network) -> Callable[..., Any]:
        calls = network.survey.calls
        ordering = Ordering(needs_conditionals=network.platform() == "cpu")
        if any(call.recomputed for call in calls):
            function = rewritten(function, ordering.checkpoints)
        if self.compression:
            find = layer_finder(call.path for call in calls)
            paths = {call.path for call in calls if call.kind in ("Conv", "ConvTranspose")}
            coded = functools.partial(packing.lossy, ordering, lambda scope: find(scope) in paths)
            function = rewritten(function, coded)
        if self.reduction:
            function = rewritten(function, functools.partial(packing.lossless, ordering))
        return self.recomputation(function, ordering) if self.recomputation else function

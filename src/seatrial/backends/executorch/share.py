"""The share of a program that a delegate runs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from seatrial.core.errors import Unsupported

PRODUCTS = ("linear", "mm", "addmm")


class Share(msgspec.Struct):
    """How many nodes of each op a delegate took, and how many it left to ExecuTorch's own kernels."""

    delegated: dict[str, int]
    left: dict[str, int]

    @classmethod
    def of(cls, programs: Iterable[tuple[Any, int]]) -> "Share":
        """Of lowered ExportedPrograms, each with the number of times that it runs."""
        from executorch.devtools.backend_debug import get_delegation_info

        delegated, left = Counter[str](), Counter[str]()
        for program, times in programs:
            for name, count in get_delegation_info(program.graph_module).delegation_by_operator.items():
                if name != "getitem":
                    delegated[_short(name)] += count.delegated * times
                    left[_short(name)] += count.non_delegated * times
        return cls(dict(sorted((+delegated).items())), dict(sorted((+left).items())))

    def metrics(self) -> dict[str, float]:
        taken = sum(self.delegated.values())
        total = taken + sum(self.left.values())
        return {"delegated_nodes": taken, "total_nodes": total, "delegated_share": taken / max(total, 1)}

    def require_products_on(self, delegate: str) -> None:
        if products := sum(self.left.get(name, 0) for name in PRODUCTS):
            reason = f"{delegate} left {products} of the model's matrix products to the portable kernels"
            raise Unsupported(reason, details={"delegated_ops": self.delegated, "portable_ops": self.left})


def _short(node_name: str) -> str:
    return node_name.removeprefix("aten_").removeprefix("dim_order_ops_").removesuffix("_default").strip("_")

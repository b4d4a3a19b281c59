"""Joins exported methods into one, each any number of times and with other weights each time.

Lowering traces its whole graph again in each of some forty passes, which takes many minutes for a deep model. The
layers differ only in their weights, so one is lowered, and its instructions are repeated here. The structures are
those of ExecuTorch's schema/program.fbs.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import get_scalar_type

_ALIGNMENT = 64
_ARENA = 1
_LISTS_OF_VALUES = (schema.IntList, schema.TensorList, schema.OptionalTensorList)


def digest(data: bytes) -> bytes:
    """XNNPACK's blobs name each weight by this, and the program holds the bytes under that name."""
    return hashlib.sha256(data).hexdigest().encode()


class Linker:
    def __init__(self, exported: Any, methods: Sequence[str]) -> None:
        """`exported` is an ExecutorchProgramManager with named mutable buffers. Its other methods are kept."""
        self._source = exported.executorch_program
        self._named = exported._named_data
        self._plans = {plan.name: plan for plan in self._source.execution_plan if plan.name in methods}
        self._others = [plan for plan in self._source.execution_plan if plan.name not in methods]
        # The methods run one after another, so they share the start of the arena. What outlives one goes behind that.
        self._arena_bytes = max(sum(plan.non_const_buffer_sizes) for plan in self._plans.values())
        self._slots: dict[object, int] = {}
        self._values: list[Any] = []
        self._inputs: list[int] = []
        self._instructions: list[Any] = []
        self._operators: list[Any] = []
        self._delegates: list[Any] = []
        self._blobs: list[Any] = []
        self._constants = list(self._source.constant_buffer)
        self._store = NamedDataStore()
        self._calls = 0

    def inputs_like(self, method: str) -> list[int]:
        """Gives the joined method the inputs that this one has."""
        self._signature = plan = self._plans[method]
        self._inputs = [len(self._values) + index for index in range(len(plan.inputs))]
        self._values += [deepcopy(plan.values[index]) for index in plan.inputs]
        return self._inputs

    def call(self, method: str, arguments: Sequence[int], swaps: Mapping[bytes, bytes] | None = None) -> list[int]:
        """Appends a method, and returns its results. They last until the next call but one of the same method.

        `swaps` holds the bytes to put in place of the method's constants, by the `digest` of those.
        """
        plan, swaps = self._plans[method], swaps or {}
        self._calls += 1
        moved = {index: len(self._values) + index for index in range(len(plan.values))}
        moved |= dict(zip(plan.inputs, arguments, strict=True)) | {-1: -1}
        values, swapped = deepcopy(plan.values), set()
        self._place(plan, [value.val for value in values])
        for value in (value.val for value in values):
            if isinstance(value, _LISTS_OF_VALUES):
                value.items = [moved[item] for item in value.items]
            is_constant = isinstance(value, schema.Tensor) and value.data_buffer_idx
            if swaps and is_constant and (key := digest(self._constants[value.data_buffer_idx].storage)) in swaps:
                value.data_buffer_idx = len(self._constants)
                self._constants.append(schema.Buffer(swaps[key]))
                swapped.add(key)
        self._values += values
        for instruction in plan.chains[0].instructions:
            self._instructions.append(schema.Instruction(self._step(plan, instruction.instr_args, moved)))
        for delegate in plan.delegates:
            swapped |= self._add_delegate(delegate, swaps)
        if lost := swaps.keys() - swapped:
            raise RuntimeError(
                f"ExecuTorch stored {len(lost)} of a layer's weights in a form that Seatrial does not know"
            )
        return [moved[index] for index in plan.outputs]

    def _place(self, plan: Any, values: list[Any]) -> None:
        """Gives each cache, with its aliases, and each result memory of its own."""
        planned = [value for value in values if isinstance(value, schema.Tensor) and value.allocation_info]
        offsets = {
            tensor.allocation_info.memory_offset: self._slot(("cache", self._calls, info.fully_qualified_name), tensor)
            for tensor in planned
            if (info := tensor.extra_tensor_info) and info.fully_qualified_name
        }
        places = [(tensor, offsets.get(tensor.allocation_info.memory_offset)) for tensor in planned]
        places += [(values[i], self._slot((plan.name, i, self._calls % 2), values[i])) for i in plan.outputs]
        for tensor, offset in places:
            if offset is not None:
                tensor.allocation_info = schema.AllocationDetails(_ARENA, offset & 0xFFFFFFFF, offset >> 32)
                tensor.extra_tensor_info = None

    def _slot(self, key: object, tensor: Any) -> int:
        if key not in self._slots:
            self._slots[key] = self._arena_bytes + -self._arena_bytes % _ALIGNMENT
            size_bytes = math.prod(tensor.sizes) * get_scalar_type(tensor.scalar_type).itemsize
            self._arena_bytes = self._slots[key] + size_bytes
        return self._slots[key]

    def _step(self, plan: Any, step: Any, moved: Mapping[int, int]) -> Any:
        if isinstance(step, schema.DelegateCall):
            return schema.DelegateCall(len(self._delegates) + step.delegate_index, [moved[i] for i in step.args])
        if not isinstance(step, schema.KernelCall):
            raise RuntimeError(f"Seatrial cannot repeat ExecuTorch's instruction {type(step).__name__}")
        if (operator := plan.operators[step.op_index]) not in self._operators:
            self._operators.append(operator)
        return schema.KernelCall(self._operators.index(operator), [moved[i] for i in step.args])

    def _add_delegate(self, delegate: Any, swaps: Mapping[bytes, bytes]) -> set[bytes]:
        """Returns the keys of the swaps that it used."""
        blob, swapped = bytes(self._source.backend_delegate_data[delegate.processed.index].data), set()
        for name, entry in (self._named.pte_data if self._named else {}).items():
            if name.encode() not in blob:
                continue
            if (key := name.removeprefix("scale_").encode()) in swaps:
                data, renamed = swaps[key], name.encode().replace(key, digest(swaps[key]))
                blob, name = blob.replace(name.encode(), renamed), renamed.decode()
                swapped.add(key)
            else:
                data = self._named.buffers[entry.buffer_index]
            self._store.add_named_data(name, data, entry.alignment)
        where = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(self._blobs))
        self._blobs.append(schema.BackendDelegateInlineData(blob))
        self._delegates.append(schema.BackendDelegate(delegate.id, where, delegate.compile_specs))
        return swapped

    def write(self, path: Path, outputs: list[int], like: str) -> None:
        """Writes the program, whose `forward` returns `outputs` as the method `like` does."""
        forward = schema.ExecutionPlan(
            name="forward",
            container_meta_type=schema.ContainerMetadata(
                self._signature.container_meta_type.encoded_inp_str,
                self._plans[like].container_meta_type.encoded_out_str,
            ),
            values=self._values,
            inputs=self._inputs,
            outputs=outputs,
            chains=[schema.Chain(self._inputs, outputs, self._instructions, None)],
            operators=self._operators,
            delegates=self._delegates,
            non_const_buffer_sizes=[0, self._arena_bytes],
        )
        program = deepcopy(self._source)
        program.execution_plan, program.constant_buffer = [forward, *self._others], self._constants
        program.backend_delegate_data = self._blobs
        whole = PTEFile(program, named_data=self._store.get_named_data_store_output())
        with path.open("wb") as file:
            serialize_pte_binary(whole, extract_delegate_segments=True).write_to_file(file)

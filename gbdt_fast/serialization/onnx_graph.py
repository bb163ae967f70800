"""A builder for ONNX graphs, whose tensors support Python's arithmetic operators."""

import itertools
from typing import Any

import numpy as np

from gbdt_fast.errors import require_extra

with require_extra("onnx"):
    from onnx import TensorProto, helper, numpy_helper

DOUBLE = TensorProto.DOUBLE
INT64 = TensorProto.INT64
STRING = TensorProto.STRING

_ML_DOMAIN = "ai.onnx.ml"
_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
_OPSET_BY_DOMAIN = {"": 21, _ML_DOMAIN: 5}
_IR_VERSION = 10
_IR_VERSION_WITH_MEMBERSHIP_SPLITS = 12
"""ONNX Runtime 1.23 evaluates set-membership splits incorrectly. It rejects this IR version."""


class GraphBuilder:
    """Collects the inputs, nodes, constants and outputs of one graph."""

    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._tensor_names = (f"gbdt-fast:{index}" for index in itertools.count())

    def add_input(self, name: str, element_type: int, *row_shape: int) -> Tensor:
        """Declare an input of shape (rows, *row_shape)."""
        value_info = self._make_value_info(name, element_type, row_shape)
        self._inputs.append(value_info)
        return Tensor(self, value_info.name)

    def add_string_input(self, name: str) -> Tensor:
        """Declare an input with one string per row."""
        return self.add_input(name, STRING)

    def add_output(self, name: str, tensor: Tensor, element_type: int, *row_shape: int) -> None:
        """Declare `tensor` as an output of shape (rows, *row_shape)."""
        value_info = self._make_value_info(name, element_type, row_shape)
        self._outputs.append(value_info)
        self._nodes.append(helper.make_node("Identity", [tensor.name], [value_info.name]))

    def add_node(self, operator: str, *arguments: Any, **attributes: Any) -> Tensor:
        """Add a node and return its first output.

        An argument that is not a `Tensor` becomes a constant. An array attribute becomes a tensor.
        """
        input_names = [
            argument.name if isinstance(argument, Tensor) else self._add_constant(argument)
            for argument in arguments
        ]
        attributes = {
            name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for name, value in attributes.items()
        }
        n_outputs = 2 if operator == "TopK" else 1
        output_names = list(itertools.islice(self._tensor_names, n_outputs))
        domain = _ML_DOMAIN if operator in _ML_OPERATORS else None
        self._nodes.append(
            helper.make_node(operator, input_names, output_names, domain=domain, **attributes)
        )
        return Tensor(self, output_names[0])

    def serialize(self) -> bytes:
        """Return the bytes of the ONNX file."""
        graph = helper.make_graph(
            self._nodes, "gbdt-fast", self._inputs, self._outputs, self._constants
        )
        opsets = [
            helper.make_opsetid(domain, version) for domain, version in _OPSET_BY_DOMAIN.items()
        ]
        has_membership_splits = any(
            attribute.name == "membership_values"
            for node in self._nodes
            for attribute in node.attribute
        )
        ir_version = _IR_VERSION_WITH_MEMBERSHIP_SPLITS if has_membership_splits else _IR_VERSION
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=ir_version, producer_name="gbdt-fast"
        )
        return bytes(model.SerializeToString())

    def _add_constant(self, value: Any) -> str:
        name = next(self._tensor_names)
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _make_value_info(self, name: str, element_type: int, row_shape: tuple[int, ...]) -> Any:
        """Describe an input or output. Underscores are appended to a name that is already used."""
        used_names = {value_info.name for value_info in (*self._inputs, *self._outputs)}
        while name in used_names:
            name += "_"
        return helper.make_tensor_value_info(name, element_type, [None, *row_shape])


class Tensor:
    """A symbolic tensor. Every operation on it adds a node to `graph`."""

    def __init__(self, graph: GraphBuilder, name: str) -> None:
        self.graph = graph
        self.name = name

    def apply_operator(self, operator: str, *arguments: Any, **attributes: Any) -> Tensor:
        """Apply an ONNX operator, with this tensor as its first input."""
        return self.graph.add_node(operator, self, *arguments, **attributes)

    def cast_to_int64(self) -> Tensor:
        return self.apply_operator("Cast", to=INT64)

    def cast_to_double(self) -> Tensor:
        return self.apply_operator("Cast", to=DOUBLE)

    def __add__(self, other: Any) -> Tensor:
        return self.apply_operator("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply_operator("Sub", other)

    def __mul__(self, other: Any) -> Tensor:
        return self.apply_operator("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply_operator("Div", other)

    def __floordiv__(self, other: Any) -> Tensor:
        return (self / other).apply_operator("Floor")

    def __mod__(self, other: Any) -> Tensor:
        return self - self // other * other

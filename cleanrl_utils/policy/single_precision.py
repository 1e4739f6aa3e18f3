"""Take float64 out of an ONNX graph, since many runtimes on robots and phones lack it."""

from typing import Any

import numpy as np


def to_float32(graph: Any) -> None:
    """Changes the graph in place.

    A normaliser subtracts a mean, then divides by what may be a tiny deviation. So a constant that is subtracted is
    split in two: its float32 value, and what rounding left of it.
    """
    from onnx import TensorProto, helper, numpy_helper

    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    doubles = {
        name: numpy_helper.to_array(each) for name, each in constants.items() if each.data_type == TensorProto.DOUBLE
    }
    for name, exact in doubles.items():
        constants[name].CopyFrom(numpy_helper.from_array(exact.astype(np.float32), constants[name].name))
    for index, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT
        if node.op_type == "Sub" and node.input[1] in doubles:
            result, exact = node.output[0], doubles[node.input[1]]
            node.output[0], remainder = f"{result}.rough", f"{result}.remainder"
            lost = np.asarray(exact - exact.astype(np.float32), np.float32)
            graph.initializer.append(numpy_helper.from_array(lost, remainder))
            graph.node.insert(index + 1, helper.make_node("Sub", [node.output[0], remainder], [result]))
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT

"""Real engines' quantised softmax."""

import numpy as np
import onnx

from support.backends import onnxruntime, require


def filled(table, **fields):
    vars(table).update(fields)
    return table


def litert(x, result, operator="SOFTMAX", delegates=True):
    """`x` is a `Quantised`, and `result` the output's scale and zero point."""
    require("xnnpack")
    import flatbuffers
    from ai_edge_litert import interpreter
    from ai_edge_litert import schema_py_generated as schema

    kind = getattr(schema.TensorType, x.codes.dtype.name.upper())
    tensors = [
        filled(
            schema.TensorT(),
            shape=list(x.codes.shape),
            type=kind,
            quantization=filled(schema.QuantizationParametersT(), scale=[scale], zeroPoint=[zero]),
        )
        for scale, zero in ((x.scale, x.zero_point), result)
    ]
    node, code = filled(schema.OperatorT(), inputs=[0], outputs=[1]), getattr(schema.BuiltinOperator, operator)
    if operator == "SOFTMAX":
        options = filled(schema.SoftmaxOptionsT(), beta=1.0)
        filled(node, builtinOptionsType=schema.BuiltinOptions.SoftmaxOptions, builtinOptions=options)
    graph = filled(schema.SubGraphT(), tensors=tensors, inputs=[0], outputs=[1], operators=[node])
    codes = [filled(schema.OperatorCodeT(), builtinCode=code, deprecatedBuiltinCode=code)]
    builder = flatbuffers.Builder()
    model = filled(schema.ModelT(), version=3, operatorCodes=codes, subgraphs=[graph], buffers=[schema.BufferT()])
    builder.Finish(model.Pack(builder), b"TFL3")
    resolver = interpreter.OpResolverType.AUTO if delegates else interpreter.OpResolverType.BUILTIN_REF
    engine = interpreter.Interpreter(model_content=bytes(builder.Output()), experimental_op_resolver_type=resolver)
    engine.allocate_tensors()
    engine.set_tensor(0, x.codes)
    engine.invoke()
    return engine.get_tensor(1)


def qlinear_softmax(x, result):
    helper, dtype = onnx.helper, x.codes.dtype
    numbers = dict(
        zip(
            "abcd",
            (np.float32(x.scale), dtype.type(x.zero_point), np.float32(result[0]), dtype.type(result[1])),
            strict=True,
        )
    )
    node = helper.make_node("QLinearSoftmax", ["x", *numbers], ["y"], domain="com.microsoft", axis=-1, opset=13)
    ends = [
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), x.codes.shape)] for name in "xy"
    ]
    constants = [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in numbers.items()]
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "graph", *ends, constants), opset_imports=opsets, ir_version=8)
    return onnxruntime().InferenceSession(model.SerializeToString()).run(None, {"x": x.codes})[0]

"""The node cases of the onnx package."""

import importlib
import warnings
from functools import cache

import numpy as np
from onnx.backend.test.case import node


@cache
def cases_of(*operators):
    """Return the cases that consist of one node with one of these operators.

    Importing an operator's module registers its cases. `collect_testcases` would instead set a filter for the whole
    process, and import every module under it, so that no later test could get another operator's cases.
    """
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for operator in operators:
            importlib.import_module(f"{node.__name__}.{operator.lower()}")
    single = [case for case in node._NodeTestCases if len(case.model.graph.node) == 1]
    return [case for case in single if case.model.graph.node[0].op_type in operators]

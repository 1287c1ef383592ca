"""Keeps statistics finite in a graph that was traced before the guard."""

from collections.abc import Sequence

import tensorflow as tf

from keras_optim._backends.guard import Guard
from keras_optim._backends.tensorflow import replicas
from keras_optim._types import Variable


class TensorFlowGuard(Guard):
    def guard_traced_writes(self, variables: Sequence[Variable]) -> None:
        # `fit` builds the optimizer after it has traced the forward pass. A
        # variable's first read in the graph is its value before that pass.
        graph, first_reads = tf.compat.v1.get_default_graph(), {}
        if tf.executing_eagerly() or not variables:
            return
        handles = {id(inner): id(outer) for outer, inner in graph.captures}
        for op in reversed(graph.get_operations()):
            if op.type == "ReadVariableOp":
                first_reads[handles.get(id(op.inputs[0]))] = op.outputs[0]
        for copy in map(replicas.own_copy, variables):
            if (old := first_reads.get(id(copy.handle))) is not None:
                copy.assign(self.finite_or(copy.read_value(), old))

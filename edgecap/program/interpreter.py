"""What the ops and the search mean, in NumPy: the oracle for passes and kernels."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from edgecap.errors import BackendError
from edgecap.program.ops import (
    FEATURES,
    WORD,
    AnyOp,
    Arithmetic,
    Attend,
    Concat,
    Embed,
    Floats,
    Linear,
    Lstm,
    Map,
    Mean,
    Program,
    Select,
    Weight,
)
from edgecap.search import History, Search

Values = dict[str, np.ndarray]

FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    "exp": np.exp,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "arctan": lambda x: 2 / np.pi * np.arctan(np.pi / 2 * x),
}
OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


def evaluate(op: AnyOp, inputs: list[np.ndarray], weights: dict[str, Weight]) -> list[np.ndarray]:
    """One op's outputs."""
    x = inputs[0]
    match op:
        case Linear():
            return [
                x @ weights[product.weight].dense().T + (0 if product.bias is None else weights[product.bias].values)
                for product in op.products
            ]
        case Embed():
            return [weights[op.table].dense(x)]
        case Select():
            return [weights[op.table].dense(weights[op.groups].values[x.argmax()])]
        case Lstm():
            sigmoid, squash = FUNCTIONS["sigmoid"], FUNCTIONS[op.activation]
            write, keep, candidate, show = np.split(x, 4, axis=1)
            cell = sigmoid(keep) * inputs[1] + sigmoid(write) * squash(candidate)
            return [sigmoid(show) * squash(cell), cell]
        case Attend():
            values, scores = inputs[1], attention_scores(op, inputs, weights)
            return [values[scores.argmax(1)] if op.hard else softmax(scores) @ values, log_sum_exp(scores)]
        case Map():
            return [FUNCTIONS[op.function](x)]
        case Arithmetic():
            return [OPERATORS[op.operator](*inputs)]
        case Mean():
            return [x.mean(0, keepdims=True)]
        case Concat():
            rows = max(map(len, inputs))
            return [np.hstack([np.broadcast_to(part, (rows, part.shape[1])) for part in inputs])]


def attention_scores(op: Attend, inputs: list[np.ndarray], weights: dict[str, Weight]) -> np.ndarray:
    """[beams, regions], before the softmax."""
    keys, _, query, *sharpness = inputs
    scores = FUNCTIONS[op.activation](keys + query[:, None]) @ weights[op.weight].values
    return scores * sharpness[0] if sharpness else scores


def run(ops: Iterable[AnyOp], values: Values, weights: dict[str, Weight]) -> Values:
    """`values`, and all that `ops` compute from them."""
    values = dict(values)
    for op in ops:
        values.update(zip(op.outputs, evaluate(op, [values[name] for name in op.inputs], weights), strict=True))
    return values


def word_table(program: Program, words: np.ndarray) -> Values:
    """The rows of the program's table for `words`: each of `program.table_values`, [len(words), width]."""
    values = run(program.table, program.constants | {WORD: words}, program.weights)
    return {name: values[name] for name in program.table_values}


def log_sum_exp(x: np.ndarray) -> np.ndarray:
    top = x.max(1, keepdims=True)
    return top + np.log(np.exp(x - top).sum(1, keepdims=True))


def softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x - log_sum_exp(x))


class Beams:
    """The beams of one image, advanced a step at a time. `values` holds everything that the last step computed."""

    def __init__(self, program: Program, features: Floats) -> None:
        self.program = program
        self.values = run(program.prepare, program.constants | {FEATURES: features}, program.weights)
        self._inherited = {state.name: self.values[state.first] for state in program.states}

    def advance(self, parents: np.ndarray, words: np.ndarray) -> Floats:
        """Extend each parent by its word. Returns the next word's log-probabilities, [beams, words]."""
        program = self.program
        given = {WORD: words} | {name: rows[parents] for name, rows in self._inherited.items()}
        self.values = run([*program.table, *program.step], self.values | given, program.weights)
        self._inherited = {state.name: self.values[state.next] for state in program.states}
        logits = self.values[program.logits]
        return logits - log_sum_exp(logits)


def candidates(log_probabilities: Floats, scores: Floats, last: np.ndarray, step: int, search: Search) -> Floats:
    """The score of each (parent, word) that the search may choose at `step`, and -inf for the rest."""
    finished = (last == search.end) & (step > 0)
    if np.isnan(log_probabilities[~finished]).any():
        raise BackendError("the decoder gave NaN for this frame")
    options = scores[:, None] + log_probabilities  # [beams, words]
    options[:, list(search.banned)] = -np.inf
    if step < search.min_words:
        options[:, search.end] = -np.inf
    if step > 0 and not search.repeats:
        options[np.arange(len(last)), last] = -np.inf
    options[finished] = -np.inf
    options[finished, search.end] = scores[finished]
    return options


def decode(program: Program, features: Floats, search: Search) -> History:
    """The search of `edgecap.search`."""
    beams = Beams(program, features)
    parents, words = np.zeros(search.beam, np.int32), np.full(search.beam, search.start, np.int32)
    scores = np.array([0] + [-np.inf] * (search.beam - 1), np.float32)
    steps = []
    for step in range(search.max_words):
        options = candidates(beams.advance(parents, words), scores, words, step, search)
        best = np.argsort(-options, axis=None, kind="stable")[: search.beam]
        scores = np.pad(options.flat[best], (0, search.beam - len(best)), constant_values=-np.inf)
        best = np.where(scores > -np.inf, np.resize(best, search.beam), search.end).astype(np.int32)
        parents, words = np.divmod(best, np.int32(options.shape[1]))
        steps.append((parents, words, scores))
        if words[0] == search.end:
            break
    return History(*map(np.stack, zip(*steps, strict=True)))


def force(program: Program, features: Floats, start: int, words: Sequence[int]) -> Floats:
    """The summed log-probability after each of `words`, which are taken whatever the search's rules say."""
    beams, parent = Beams(program, features), np.zeros(1, np.int32)
    each = [
        beams.advance(parent, np.array([last]))[0, word] for last, word in zip([start, *words], words, strict=False)
    ]
    return np.cumsum(each, dtype=np.float32)

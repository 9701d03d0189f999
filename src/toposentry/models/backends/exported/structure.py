"""Finding the layers of an exported graph from the way that its operators are connected.

The choices follow those of `find_layers` for a module. A graph has no submodules, so a block is recognised as
a stretch where the data divides into branches and joins again.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from toposentry.models.backends.exported.graph import Graph, Role, Step
from toposentry.models.backends.layers import a_third_in, late_first

_CHANNEL_AXES: dict[Role, int] = {"convolution": 1, "product": -1, "batch_norm": 1, "layer_norm": -1}


@dataclass(frozen=True)
class Layer:
    """A convolution, linear layer or normalisation.

    Attributes:
        input: The name of the value that it reads.
        output: The name of its result, after any separate operators for its bias and its number format.
        axis: The axis of both values that holds the channels.
        is_weighted: Whether it is a convolution or a linear layer.
        position: Its index in `Structure.steps`.
    """

    input: str
    output: str
    axis: int
    is_weighted: bool
    position: int


class Structure:
    """The part of `graph` that carries the picture to the value `output`, or to any value if that is None.

    Attributes:
        steps: The operators of that part. Their inputs leave out weights, constants and shapes.
        layers: The convolutions, linear layers and normalisations among them.
        weighted: The convolutions and linear layers alone.
    """

    def __init__(self, graph: Graph, output: str | None = None) -> None:
        self.steps = _leading_to(output, _reading(graph.input.name, graph.steps))
        self._readers: dict[str, list[Step]] = defaultdict(list)
        for step in self.steps:
            for name in step.inputs:
                self._readers[name].append(step)
        self.layers = [
            Layer(
                step.inputs[0],
                self._after(step, ("add", "multiply", "convert")),
                _CHANNEL_AXES[step.role],
                step.role in ("convolution", "product"),
                position,
            )
            for position, step in enumerate(self.steps)
            if step.role in _CHANNEL_AXES
        ]
        self.weighted = [layer for layer in self.layers if layer.is_weighted]

    def embedding(self) -> str:
        """Return the name of the last weighted layer's input, or "" if there is no such layer."""
        return self.weighted[-1].input if self.weighted else ""

    def hidden(self) -> str:
        """Return the name of the output of the block, or else the weighted layer, a third of the way in."""
        stages, are_blocks = self._stages()
        return a_third_in(stages, are_blocks=are_blocks) if stages else ""

    def token_candidates(self) -> list[str]:
        """Return the names of the values that tokens may be read from, with the preferred one first."""
        return late_first(self._stages()[0])

    def _stages(self) -> tuple[list[str], bool]:
        """Return the blocks' outputs and True or, with under three blocks, the weighted layers' and False."""
        blocks = self._blocks()
        return (blocks, True) if len(blocks) >= 3 else ([layer.output for layer in self.weighted], False)

    def near(self, name: str, count: int = 6) -> list[Layer]:
        """Return the `count` layers that run closest in time to the value `name`."""
        position = next((index for index, step in enumerate(self.steps) if name in step.outputs), 0)
        return sorted(self.layers, key=lambda layer: abs(layer.position - position))[:count]

    def _after(self, step: Step, roles: tuple[Role, ...]) -> str:
        """Follow the result of `step` through any operators of these `roles` that are its only readers."""
        name = step.outputs[0]
        while len(readers := self._readers.get(name, [])) == 1:
            if readers[0].role not in roles or len(readers[0].inputs) > 1:
                break
            name = readers[0].outputs[0]
        return name

    def _blocks(self) -> list[str]:
        """Return the name of each block's output."""
        last_read = {name: index for index, step in enumerate(self.steps) for name in step.inputs}
        blocks: list[str] = []
        waiting: set[str] = set(self.steps[0].inputs) if self.steps else set()
        roles: list[Role] = []
        follows_attention = False
        for index, step in enumerate(self.steps):
            roles.append(step.role)
            waiting = {name for name in (*waiting, *step.outputs) if last_read.get(name, 0) > index}
            if len(waiting) > 1:
                continue
            # All the data now passes through one value. Branches that join in a product are only a gate, as
            # in squeeze-and-excitation.
            if roles.count("convolution") + roles.count("product") > 1 and step.role != "multiply":
                if follows_attention and "attention" not in roles:
                    # A transformer's block is its attention together with the MLP after it.
                    blocks.pop()
                follows_attention = "attention" in roles
                blocks.append(self._after(step, ("activation", "convert")))
            roles = []
        return blocks


def _reading(image: str, steps: list[Step]) -> list[Step]:
    """Return the `steps` that depend on the value `image`, each with only its inputs that do."""
    carriers, kept = {image}, []
    for step in steps:
        inputs = tuple(dict.fromkeys(name for name in step.inputs if name in carriers))
        # The names in a graph are unique, unless it is damaged.
        if inputs and step.outputs and step.role != "shape" and carriers.isdisjoint(step.outputs):
            carriers.update(step.outputs)
            is_attention = step.role == "product" and len(inputs) > 1
            kept.append(replace(step, inputs=inputs, role="attention" if is_attention else step.role))
    return kept


def _leading_to(output: str | None, steps: list[Step]) -> list[Step]:
    """Return the `steps` that the value `output` depends on.

    If none does, all are returned. That happens when a program fills in its output through a view.
    """
    needed, kept = {output}, []
    for step in reversed(steps):
        if needed.intersection(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1] or steps

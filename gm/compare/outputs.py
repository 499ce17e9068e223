"""A result divided into outputs, each with its comparator: from a live value, and to and from a golden."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from gm.compare.comparators.base import Comparator, Fields, tensors_of
from gm.compare.comparators.custom import Custom
from gm.compare.comparators.detections import Detections
from gm.compare.comparators.elementwise import Elementwise, Numbers
from gm.compare.comparators.pixels import Pixels
from gm.compare.comparators.sketch import Sketch
from gm.compare.parameters import Weight
from gm.compare.rules import Rules, comparator_from, patterns_for
from gm.errors import UsageError
from gm.key import Precision
from gm.names import output_name, suggestion
from gm.schema import (
    GRADIENTS,
    RESULT,
    SCORES,
    SUFFIXES,
    Golden,
    Limit,
    Node,
    OutputRecord,
    Role,
    Site,
    Steps,
    Tolerance,
    tensor_name,
)
from gm.tensors.blocks import kept
from gm.tensors.kinds import dense, dtype_name, is_inexact
from gm.tensors.tree import ROOT, Leaf, Tree, descend, flatten, item_path, itemised, rebuild

_DEFAULTS = (Detections(), Pixels(), Numbers(), Elementwise())
_PATHS_SHOWN = 12
_KEY_LIKE_ROOT = f"{ROOT}'"  # the path of a key of that name, which a tolerance means sooner than the whole result
_Outputs = TypeVar("_Outputs", bound="Outputs")


class MetricNeeded(UsageError):
    """A golden was recorded with a user's own comparator, and none was given."""


@dataclass(frozen=True)
class Output:
    path: str
    comparator: Comparator
    fields: Fields
    tolerance: Tolerance | None = None
    site: Site = RESULT
    limits: Mapping[Precision, Limit] = field(default_factory=dict)
    weight: Weight | None = None  # of a parameter's gradient

    @property
    def name(self) -> str:
        return output_name(self.path)

    @property
    def is_beside(self) -> bool:
        """Whether it stands beside the result, as a gradient does, or the odds behind a sample."""
        return self.site.role != "result"


@dataclass(frozen=True)
class Outputs:
    layout: Node
    by_path: dict[str, Output]
    is_run: ClassVar[bool] = False

    def __iter__(self) -> Iterator[Output]:
        return iter(self.by_path.values())

    def unlike(self, then: Steps | None) -> dict[str, str]:
        """The paths that cannot be set against those of a golden with these steps, each with the reason."""
        return {}

    def leaves(self) -> dict[tuple[str, str], Leaf]:
        """By path and field."""
        return {(output.path, name): leaf for output in self for name, leaf in output.fields.items()}

    def without_tolerance(self) -> Outputs:
        return replace(self, by_path={output.path: replace(output, tolerance=None) for output in self})

    def without_scores(self) -> Outputs:
        return replace(self, by_path={output.path: output for output in self if output.site.role not in SCORES})

    def with_weights(self, weights: Mapping[str, Weight]) -> Outputs:
        """Each gradient with its parameter, by name."""
        own = (replace(o, weight=weights.get(o.site.name)) if o.site.role == "gradient" else o for o in self)
        return replace(self, by_path={output.path: output for output in own})

    def in_step(self, step: int) -> Outputs:
        return replace(self, by_path={o.path: replace(o, site=Site(step=step, name=o.path)) for o in self})

    def with_beside(
        self: _Outputs, role: Role, values: Mapping[int, Fields], comparator: Comparator | None = None
    ) -> _Outputs:
        """With one more output in each of these steps."""
        by_path, is_run = dict(self.by_path), self.is_run
        for step, fields in values.items():
            path = f"{step}.{SUFFIXES[role]}" if is_run else SUFFIXES[role]
            by_path[path] = Output(
                path, comparator or Elementwise(), fields, site=Site(step=step if is_run else None, role=role)
            )
        return replace(self, by_path=by_path)

    def value(self) -> Any:
        """The result in its own nesting. Where a comparator keeps less than the leaf, that is given as a dict."""
        leaves: dict[str, object] = {}
        nodes = {node.path: node for node in descend(self.layout)}
        for output in self:
            if not output.is_beside:
                for name, path in output.comparator.claim(nodes[output.path], self.layout).items():
                    leaves[path] = output.fields.get(name, None if name else output.fields)
        return rebuild(self.layout, leaves.get)


def split(
    value: object,
    rules: Rules,
    gradients: Mapping[str, Tensor] | None = None,
    *,
    inputs: Mapping[str, Tensor] | None = None,
) -> Outputs:
    """Copy a live result to the CPU as outputs. `inputs` are the model's, by path, for comparators that use one."""
    return split_tree(flatten(value), rules, gradients, inputs=inputs)


def split_tree(
    tree: Tree,
    rules: Rules,
    gradients: Mapping[str, Tensor] | None = None,
    *,
    inputs: Mapping[str, Tensor] | None = None,
    is_run: bool = False,
) -> Outputs:
    """With `is_run`, the tree is a list of what each step has yielded."""
    tree = itemised(itemised(tree, {ROOT}) if is_run else tree, _lists_named_by(rules, tree))
    leaves, grads = dict(tree.leaves), []
    steps = enumerate(tree.layout.children if is_run else ())
    sites = {node.path: _site_in(step, yielded, node) for step, yielded in steps for node in descend(yielded)}
    for name, gradient in (gradients or {}).items():
        path = f"{GRADIENTS}.{name}" + "'" * (f"{GRADIENTS}.{name}" in leaves)
        leaves[path], sites[path] = dense(gradient), Site.of_gradient(name)
        grads.append(Node("tensor", path))
    whole, used = Tree(tree.layout, leaves), set[str]()
    if any(child.path == _KEY_LIKE_ROOT for child in tree.layout.children):
        rules = replace(rules, tolerance={_KEY_LIKE_ROOT if p == ROOT else p: t for p, t in rules.tolerance.items()})
    rules = replace(rules, compare={pattern: each.given(tree, inputs) for pattern, each in rules.compare.items()})
    roots = [tree.layout, *([Node("dict", GRADIENTS, children=tuple(grads))] if grads else [])]
    placed = [found for root in roots for found in _place(root, whole, rules, used, None, _Inherited())]
    claims = [(node, comparator, own, comparator.claim(node, tree.layout)) for node, comparator, own in placed]
    borrowed = {
        path for node, *_, claim in claims for path in claim.values() if not node.children and path != node.path
    }
    of_borrowed = {node.path: own for node, _, own in placed if node.path in borrowed}
    _require_used(rules, used, whole)
    any_floats, by_path = any(map(is_inexact, leaves.values())), {}
    for node, comparator, own, claim in claims:
        if node.path not in borrowed:
            fields = comparator.keep({name: _copy(leaves[path]) for name, path in claim.items()})
            own = own or next(filter(None, map(of_borrowed.get, claim.values())), None)
            covered = not any_floats or any(map(is_inexact, fields.values()))  # a blanket leaves labels exact
            tolerance = own or (rules.blanket if covered else None)
            by_path[node.path] = Output(node.path, comparator, fields, tolerance, sites.get(node.path, RESULT))
    return Outputs(tree.layout, by_path)


def _site_in(step: int, yielded: Node, node: Node) -> Site:
    return Site(step=step, name=node.path[len(yielded.path) + 1 :])


def stored_outputs(golden: Golden, metrics: Mapping[str, Comparator] | None = None) -> Outputs:
    """A golden's outputs. `metrics` gives the user's own comparators by path, since no code is ever stored."""
    by_path = {}
    for record in golden.record.outputs:
        fields: Fields = {name: golden.tensors[tensor_name(record.path, name)] for name in record.dtypes}
        comparator = _stored_comparator(record, golden.record.layout, metrics or {})
        by_path[record.path] = Output(
            record.path,
            comparator,
            fields | record.constants,
            record.tolerance,
            record.site,
            record.limits,
            Weight(None, record.weight) if record.weight else None,
        )
    return Outputs(golden.record.layout, by_path)


def to_records(outputs: Outputs) -> tuple[tuple[OutputRecord, ...], dict[str, Tensor]]:
    records, tensors = [], dict[str, Tensor]()
    for output in outputs:
        own = tensors_of(output.fields)
        tensors |= {tensor_name(output.path, name): tensor for name, tensor in own.items()}
        records.append(
            OutputRecord(
                path=output.path,
                is_beside=output.is_beside,
                dtypes={name: dtype_name(tensor) for name, tensor in own.items()},
                constants={name: leaf for name, leaf in output.fields.items() if isinstance(leaf, str)},
                comparator=output.comparator.spec,
                tolerance=output.tolerance,
                limits=dict(output.limits),
                site=output.site,
                weight=output.weight.print_of() if output.weight else (),
            )
        )
    return tuple(records), tensors


def _lists_named_by(rules: Rules, tree: Tree) -> set[str]:
    """The long lists of floats that keep their items: a rule names one of those, or a user's metric takes them."""
    patterns = {**rules.compare, **rules.tolerance}
    if not patterns:
        return set()
    metrics = {pattern: each for pattern, each in rules.compare.items() if isinstance(each, Custom)}
    taken = (node for node in descend(tree.layout) if patterns_for(node.path, metrics))
    found = {below.path for node in taken for below in descend(node) if below.kind == "numbers"}
    for path in (node.path for node in descend(tree.layout) if node.kind == "numbers"):
        others = dict.fromkeys(patterns.keys() - patterns_for(path, patterns))
        if others and any(patterns_for(item_path(path, at), others) for at in range(len(tree.leaves[path]))):
            found.add(path)
    return found


def _stored_comparator(record: OutputRecord, layout: Node, metrics: Mapping[str, Comparator]) -> Comparator:
    if record.comparator.kind != Custom.kind:
        return comparator_from(record.comparator)
    given = metrics.get(record.path)
    if not isinstance(given, Custom):
        raise MetricNeeded(
            f"{record.path} is compared by {record.comparator.options.get('name')}, which is not at hand."
        )
    return given.at(next((node for node in descend(layout) if node.path == record.path), Node("tensor", record.path)))


@dataclass(frozen=True)
class _Inherited:
    """What the patterns of `tolerance` have given the nodes above."""

    tolerance: Tolerance | None = None
    beaten: frozenset[str] = frozenset()  # those that another came before, and so does below


def _place(
    node: Node, tree: Tree, rules: Rules, used: set[str], offered: str | None, above: _Inherited
) -> Iterator[tuple[Node, Comparator, Tolerance | None]]:
    """Walk down to the nodes that comparators take. What a pattern gives a node also applies below it."""
    offers = [*patterns_for(node.path, rules.compare), *filter(None, [offered])]
    taker = next((pattern for pattern in offers if rules.compare[pattern].takes(node, tree)), None)
    default = None if taker else next((each for each in _DEFAULTS if each.takes(node, tree)), None)
    named = patterns_for(node.path, rules.tolerance)
    if node is tree.layout and not (taker or default):  # a glob means what the result holds
        named = [ROOT] if ROOT in named else []
    used.update(f"tolerance {pattern}" for pattern in named)
    named = [pattern for pattern in named if pattern not in above.beaten]
    own = rules.tolerance[named[0]] if named else above.tolerance
    if taker:
        used.add(f"compare {taker}")
        yield node, rules.compare[taker].at(node), own
    elif default:
        sketching, has_tolerance = rules.sketching if type(default) is Elementwise else None, bool(own or rules.blanket)
        is_large = sketching and sketching.takes(node.path, tree.leaves[node.path], has_tolerance=has_tolerance)
        yield node, Sketch() if is_large else default, own
    else:
        below = _Inherited(own, above.beaten.union(named[1:]))
        for child in node.children:
            yield from _place(child, tree, rules, used, offers[0] if offers else None, below)


def _require_used(rules: Rules, used: set[str], tree: Tree) -> None:
    for option, patterns in (("compare", rules.compare), ("tolerance", rules.tolerance)):
        for pattern in patterns:
            if f"{option} {pattern}" not in used:
                paths = list(tree.leaves)
                listed = ", ".join(paths[:_PATHS_SHOWN]) + ", ..." * (len(paths) > _PATHS_SHOWN)
                nodes = (node for node in descend(tree.layout) if option == "compare" or node is not tree.layout)
                known = any(patterns_for(node.path, {pattern: None}) for node in nodes)
                problem = "does not suit" if known else "names no output with"
                suits = rules.compare[pattern].suits if option == "compare" else ""
                hint = f" {suits}".rstrip() if known else suggestion(pattern, paths)
                raise UsageError(f"`{option}` {problem} {pattern!r}.{hint} The result holds: {listed}.")


def _copy(leaf: Leaf) -> Leaf:
    """The model may overwrite its own tensors on the next pass."""
    if isinstance(leaf, str):
        return leaf
    plain = leaf.detach() if type(leaf) is Tensor else leaf.detach().as_subclass(Tensor)
    if plain.is_conj() or plain.is_neg():
        plain = plain.resolve_conj().resolve_neg()
    return kept(plain.contiguous())

"""From roles and groups to routes."""

import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from keras_optim._contracts.rule import RULES
from keras_optim._contracts.view import MatrixView
from keras_optim._routing import by_layer
from keras_optim._routing.group import RATE_FIELDS
from keras_optim._routing.group import Group
from keras_optim._routing.owners import Owners
from keras_optim._routing.roles import Kind
from keras_optim._routing.roles import Named
from keras_optim._routing.roles import Role
from keras_optim._routing.route import OVERWRITE
from keras_optim._routing.route import Route
from keras_optim._routing.selection import Candidates
from keras_optim._routing.selection import Selection

FALLBACK = "adamw"
"""What most optimizers for matrices use for every other weight."""

_MATRIX_FIELDS = ("input_axes", "batch_axes", "splits")


@dataclasses.dataclass(frozen=True)
class Router:
    """Everything that an optimizer's arguments say about routing."""

    rule: str
    groups: Sequence[Group]
    undecayed: Selection
    excluded: Sequence[str] = ()
    tables_are_matrices: bool = False
    owners: Owners = Owners()
    fallback: str = FALLBACK

    def fingerprint(self) -> str:
        """Tells whether saved routes came from the same arguments.

        Paths and the model are left out: names shift, and neither is saved.
        """
        facts: list[Any] = [
            self.rule,
            [(g._selection.patterns, g._fixed_fields()) for g in self.groups],
            self.undecayed.patterns,
            self.excluded,
            self.tables_are_matrices,
        ]
        if any(group.options for group in self.groups):
            facts.append([sorted(group.options) for group in self.groups])
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    @property
    def has_objects(self) -> bool:
        """Whether it selects by something that the fingerprint cannot hold."""
        selections = [self.undecayed, *(g._selection for g in self.groups)]
        return any(selection.objects for selection in selections)

    def route(self, candidates: Candidates) -> list[Route]:
        named = candidates.named
        if _is_on_matrices(self.rule):
            found = self.roles(candidates)
        else:  # Heads change nothing here, and finding them takes time.
            found = by_layer.classify(self.owners, candidates.weights)
        fields: list[dict[str, Any]] = [{} for _ in named]
        for i in Selection(tuple(self.excluded)).select(candidates):
            fields[i] = {"rule": self.fallback, "reason": "in `exclude_layers`"}
        for place, group in enumerate(self.groups):
            members = group._selection.select(candidates)
            _check_has_matrix(group, [found[i] for i in members])
            for i in members:
                _add_group(fields[i], group, place)
        for i in self._undecayed(candidates):
            fields[i] |= {"weight_decay": 0.0, "decay_groups": []}
        routes = [
            Route(
                name.path, OVERWRITE, MatrixView(name.shape), "float8 statistic"
            )
            if getattr(weight, "overwrite_with_gradient", False)
            else self._route(name, role, own)
            for weight, name, role, own in zip(
                candidates.weights, named, found, fields
            )
        ]
        # Equal views share one object, so its cached properties are shared too.
        views = {route.view: route.view for route in routes}
        routes = [dataclasses.replace(x, view=views[x.view]) for x in routes]
        unknown = [
            f"{route.path} {route.view.shape}"
            for route, role, own in zip(routes, found, fields)
            if role.kind is Kind.UNKNOWN and _is_on_matrices(self.rule)
            if route.rule != OVERWRITE and not {"rule", "input_axes"} & {*own}
        ]
        if unknown:
            warnings.warn(
                "The input and output axes of these weights cannot be told, so "
                f"they get AdamW: {', '.join(unknown)}. Pass a `Group` with "
                "`input_axes` or `rule='adamw'`.",
                stacklevel=2,
            )
        return routes

    def roles(self, candidates: Candidates) -> list[Role]:
        """Each weight's role. The model is traced for them only once."""
        if candidates.roles is None:
            weights = candidates.weights
            found = by_layer.classify(self.owners, weights)
            candidates.roles = by_layer.with_heads(self.owners, weights, found)
        return candidates.roles

    def _undecayed(self, candidates: Candidates) -> set[int]:
        chosen = self.undecayed.by_saved_paths(candidates)
        for variable in self.undecayed.objects:
            found = candidates.by_object(variable)
            if not found and variable.trainable:
                _warn_unmatched(variable.name)
            chosen |= found
        for name in self.undecayed.patterns:
            found = candidates.by_pattern(name) | {
                i
                for i, path in enumerate(candidates.paths)
                if _search(name, path.rpartition("/")[2])
            }
            if not found:
                _warn_unmatched(name)
            chosen |= found
        return chosen

    def _route(
        self, weight: Named, role: Role, fields: dict[str, Any]
    ) -> Route:
        rule, reason, decay = self.rule, "the optimizer's own rule", None
        # A group's axes make any weight a matrix, but for biases and scales.
        has_axes = "input_axes" in fields and role.kind is not Kind.VECTOR
        if _is_on_matrices(self.rule):
            is_table = role.kind is Kind.TABLE and self.tables_are_matrices
            if not (role.kind is Kind.MATRIX or is_table or has_axes):
                rule = self.fallback
            reason = "axes set by a Group" if has_axes else role.reason
            decay = 0.0 if role.kind is Kind.VECTOR else None
        is_chosen = has_axes and _is_on_matrices(self.rule)
        if "rule" in fields:
            if not (
                _is_on_matrices(fields["rule"]) and role.kind is Kind.VECTOR
            ):
                rule, reason = fields["rule"], fields["reason"]
                is_chosen = "rule_by_group" in fields
        if 0 in weight.shape and _is_on_matrices(rule):
            rule, reason = self.fallback, "it has no entries"
        return Route(
            weight.path,
            rule,
            _view(weight, role, fields)
            if _is_on_matrices(rule)
            else MatrixView(weight.shape),
            reason,
            fields.get("learning_rate_scale", 1.0),
            fields.get("weight_decay", decay),
            tuple(fields.get("option_groups", ())),
            tuple(fields.get("rate_groups", ())),
            tuple(fields.get("decay_groups", ())),
            is_chosen=is_chosen,
        )


def keeping_rules(
    routes: Sequence[Route], saved: Sequence[Route] | None
) -> list[Route]:
    """`routes`, with the `saved` rule and axes where no `Group` chose them.

    A weight's role depends on how much of the model could be seen, and saved
    state only suits the role that it was made for.
    """

    def kept(new: Route, old: Route) -> Route:
        is_same = (new.rule, new.view.input_axes) == (
            old.rule,
            old.view.input_axes,
        )
        if new.is_chosen or old.is_chosen or is_same:
            return new
        return dataclasses.replace(
            new, rule=old.rule, view=old.view, reason=old.reason
        )

    return list(map(kept, routes, saved or routes))


def _add_group(fields: dict[str, Any], group: Group, place: int) -> None:
    """Lets a group override what earlier ones have said of a weight."""
    given = group._fixed_fields()
    if group.options:
        fields.setdefault("option_groups", []).append(place)
    if "weight_decay" in group.options:
        given = {"weight_decay": None} | given
    if group.rule:
        given |= {"reason": "set by a Group", "rule_by_group": True}
    fields |= given
    for field, key in zip(RATE_FIELDS, ("rate_groups", "decay_groups")):
        earlier = [] if field in given else fields.get(key, [])
        fields[key] = earlier + ([group.name] if group.name else [])


def _is_on_matrices(rule: str) -> bool:
    return RULES[rule].scope == "matrix"


def _view(weight: Named, role: Role, fields: dict[str, Any]) -> MatrixView:
    shape, rank = weight.shape, len(weight.shape)

    def refuse(problem: str) -> ValueError:
        given = {key: fields[key] for key in _MATRIX_FIELDS if key in fields}
        return ValueError(
            f"'{weight.path}', of shape {shape}, cannot be read as matrices: "
            f"{problem}. Received: {given or 'no axes'}"
        )

    def given(key: str) -> set[int]:
        axes = fields.get(key, ())
        if not all(-rank <= axis < rank for axis in axes):
            raise refuse(f"`{key}` must lie in [{-rank}, {rank})")
        return {axis % rank for axis in axes}

    inputs, batch = given("input_axes"), given("batch_axes")
    if "input_axes" not in fields:
        inputs = set(role.input_axes) - batch
    if "batch_axes" not in fields:
        batch = set(role.batch_axes) - inputs
    if not inputs:
        raise refuse("its Group needs `input_axes`")
    if inputs & batch or len(inputs | batch) == rank:
        raise refuse(
            "input and batch axes must differ, and leave an output axis"
        )
    splits = fields.get("splits", [shape[-1]])
    if isinstance(splits, int):
        splits = [shape[-1] // splits] * splits
    if sum(splits) != shape[-1]:
        raise refuse(
            f"`splits` must cut the last axis, of {shape[-1]}, exactly"
        )
    pieces = tuple(splits) if len(splits) > 1 else ()
    return MatrixView(
        shape,
        tuple(sorted(inputs)),
        tuple(sorted(batch)),
        pieces,
        role.is_per_example,
    )


def _check_has_matrix(group: Group, members: Sequence[Role]) -> None:
    needs_matrix = group.rule is not None and _is_on_matrices(group.rule)
    needs_matrix |= any(key in group._fields() for key in _MATRIX_FIELDS)
    if needs_matrix and members and all(m.kind is Kind.VECTOR for m in members):
        raise ValueError(
            f"{group} needs a matrix, but it matches only biases and scales."
        )


def _search(expression: str, name: str) -> bool:
    try:
        return re.search(expression, name) is not None
    except re.error:  # A glob need not be a valid regular expression.
        return False


def _warn_unmatched(name: str) -> None:
    warnings.warn(
        f"`exclude_from_weight_decay` got {name!r}, which matches no trainable "
        "variable.",
        stacklevel=2,
    )

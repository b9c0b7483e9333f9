"""The costs that are not norms, as part of a program."""

import numpy as np

from sapper.solvers.milp.formulation import Formulation
from sapper.solvers.milp.program import Sum, total
from sapper.threat.costs import Coefficients, Separable, Substitution, Surcharge

_WHOLE_ROW = -1  # stands in for a feature, in a charge that belongs to none


def is_linear(surcharge: Surcharge | None) -> bool:
    return not isinstance(surcharge, Separable) or isinstance(surcharge.after, Coefficients)


def mark_savings(form: Formulation) -> None:
    """Count as useful the moves that can lower the surcharge."""
    surcharge = form.space.surcharge
    if isinstance(surcharge, Substitution):
        form.useful[:, np.concatenate(surcharge.classes)] = True
    elif surcharge is not None and isinstance(surcharge.after, Coefficients):
        form.useful |= np.stack([surcharge.after.weights > 0, surcharge.after.weights < 0])


def add_surcharge(form: Formulation) -> None:
    surcharge = form.space.surcharge
    if isinstance(surcharge, Substitution):
        _add_substitution(form, surcharge)
    elif surcharge is not None and isinstance(surcharge.after, Coefficients):
        x, weights = form.x[None], surcharge.after.weights
        slots = np.flatnonzero((weights != 0) & ~np.isnan(form.x))
        start = float(np.nan_to_num(surcharge.before(x) - surcharge.after(x), nan=0.0)[0])
        saving = form.after_change(start, slots, -weights[slots])
        paid = form.program.variable() * min(form.cap, max(-form.program.span(saving)[0], 0.0))
        form.program.require(saving + paid)
        form.charge(_WHOLE_ROW, paid)


def _add_substitution(form: Formulation, surcharge: Substitution) -> None:
    program = form.program
    for members in surcharge.classes:
        sides = [side for j in members.tolist() for side in form.sides_of(j)]
        flips = [total(side.size for side in sides if side.sign == sign) for sign in (-1, 1)]
        swapped = program.flag() if all(flip.terms for flip in flips) else Sum()
        for flip in flips:
            program.require(flip - swapped)
        for side in sides:
            price = float((surcharge.price_up if side.sign > 0 else surcharge.price_down)[side.feature])
            paid = program.flag()
            program.require(paid + swapped - side.size)
            form.charge(side.feature, paid * price)

"""NumPy references of the ops that update variables.

An update rule takes the op's inputs in the op's order, and returns the new value of each variable among them.

Do not rename the parameters of a rule. They follow TensorFlow's input names, and optimiser_ops.py reads them from the
signature to look up each input in VARIABLE_RANGES and HYPERPARAMETERS. `grad` and `indices` are the only other names.
"""

from typing import Any, Callable, Dict

import numpy as np

Array = Any

# The range of each variable's initial values. `ms` must exceed the square of `mg`.
VARIABLE_RANGES = {
    **dict.fromkeys(["var", "m", "mom", "linear"], (-2.0, 2.0)),
    **dict.fromkeys(["accum", "accum_update", "v", "vhat"], (0.5, 3.0)),
    "mg": (-1.0, 1.0),
    "ms": (5.0, 6.0),
}
# These give far larger updates than real training does, so that an incorrect update is visible in the variable.
HYPERPARAMETERS = {
    "lr": 0.75,
    "momentum": 0.5,
    "rho": 0.875,
    "epsilon": 0.125,
    "beta1": 0.75,
    "beta2": 0.875,
    "beta1_power": 0.5,
    "beta2_power": 0.625,
    "l1": 0.125,
    "l2": 0.25,
    "l2_shrinkage": 0.375,
    "lr_power": -0.5,
}


def _apply_momentum(var: Array, accum: Array, lr: float, grad: Array, momentum: float) -> tuple:
    accum = accum * momentum + grad
    return var - lr * accum, accum


def _apply_keras_momentum(var: Array, accum: Array, lr: float, grad: Array, momentum: float) -> tuple:
    accum = accum * momentum - lr * grad
    return var + accum, accum


def _update_moving_average(average: Array, value: Array, decay: float) -> Array:
    return decay * average + (1 - decay) * value


def _apply_amsgrad(
    var: Array, m: Array, v: Array, vhat: Array, beta1_power: float, beta2_power: float,
    lr: float, beta1: float, beta2: float, epsilon: float, grad: Array,
) -> tuple:  # fmt: skip
    m = _update_moving_average(m, grad, beta1)
    v = _update_moving_average(v, grad**2, beta2)
    vhat = np.maximum(vhat, v)
    rate = lr * np.sqrt(1 - beta2_power) / (1 - beta1_power)
    return var - rate * m / (np.sqrt(vhat) + epsilon), m, v, vhat


def _apply_adam(
    var: Array, m: Array, v: Array, beta1_power: float, beta2_power: float,
    lr: float, beta1: float, beta2: float, epsilon: float, grad: Array,
) -> tuple:  # fmt: skip
    return _apply_amsgrad(var, m, v, 0, beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad)[:3]


def _apply_adamax(
    var: Array, m: Array, v: Array, beta1_power: float,
    lr: float, beta1: float, beta2: float, epsilon: float, grad: Array,
) -> tuple:  # fmt: skip
    m = _update_moving_average(m, grad, beta1)
    v = np.maximum(beta2 * v, np.abs(grad))
    return var - lr / (1 - beta1_power) * m / (v + epsilon), m, v


def _apply_adadelta(
    var: Array, accum: Array, accum_update: Array, lr: float, rho: float, epsilon: float, grad: Array
) -> tuple:
    accum = _update_moving_average(accum, grad**2, rho)
    update = np.sqrt((accum_update + epsilon) / (accum + epsilon)) * grad
    return var - lr * update, accum, _update_moving_average(accum_update, update**2, rho)


def _apply_adagrad(var: Array, accum: Array, lr: float, epsilon: float, grad: Array) -> tuple:
    accum = accum + grad**2
    return var - lr * grad / (np.sqrt(accum) + epsilon), accum


def _apply_rms_prop(
    var: Array, ms: Array, mom: Array, lr: float, rho: float, momentum: float, epsilon: float, grad: Array
) -> tuple:
    ms = _update_moving_average(ms, grad**2, rho)
    mom = mom * momentum + lr * grad / np.sqrt(ms + epsilon)
    return var - mom, ms, mom


def _apply_centred_rms_prop(
    var: Array, mg: Array, ms: Array, mom: Array, lr: float, rho: float, momentum: float, epsilon: float, grad: Array
) -> tuple:
    mg = _update_moving_average(mg, grad, rho)
    var, ms, mom = _apply_rms_prop(var, ms, mom, lr, rho, momentum, epsilon - mg**2, grad)
    return var, mg, ms, mom


def _apply_ftrl_with_shrinkage(
    var: Array, accum: Array, linear: Array, grad: Array,
    lr: float, l1: float, l2: float, l2_shrinkage: float, lr_power: float,
) -> tuple:  # fmt: skip
    new_accum = accum + grad**2
    linear = linear + grad + 2 * l2_shrinkage * var - (new_accum**-lr_power - accum**-lr_power) / lr * var
    quadratic = new_accum**-lr_power / lr + 2 * l2
    return (np.clip(linear, -l1, l1) - linear) / quadratic, new_accum, linear


def _apply_ftrl(
    var: Array, accum: Array, linear: Array, grad: Array, lr: float, l1: float, l2: float, lr_power: float
) -> tuple:
    return _apply_ftrl_with_shrinkage(var, accum, linear, grad, lr, l1, l2, 0, lr_power)


# Each of these also has a sparse op, which takes the row indices after `grad`.
_DENSE_AND_SPARSE: Dict[str, Callable] = {
    "Adadelta": _apply_adadelta,
    "Adagrad": lambda var, accum, lr, grad: _apply_adagrad(var, accum, lr, 0, grad),
    "AdagradV2": _apply_adagrad,
    "CenteredRMSProp": _apply_centred_rms_prop,
    "Ftrl": _apply_ftrl,
    "FtrlV2": _apply_ftrl_with_shrinkage,
    "KerasMomentum": _apply_keras_momentum,
    "Momentum": _apply_momentum,
    "RMSProp": _apply_rms_prop,
}
# Each key is an op type and part of a check label, //verify/ops:KEY.
UPDATE_RULES: Dict[str, Callable] = {
    **{"ResourceApply" + name: rule for name, rule in _DENSE_AND_SPARSE.items()},
    **{"ResourceSparseApply" + name: rule for name, rule in _DENSE_AND_SPARSE.items()},
    "ResourceApplyAdaMax": _apply_adamax,
    "ResourceApplyAdam": _apply_adam,
    "ResourceApplyAdamWithAmsgrad": _apply_amsgrad,
    "ResourceApplyGradientDescent": lambda var, lr, grad: (var - lr * grad,),
    "AssignAddVariableOp": lambda var, grad: (var + grad,),
    "AssignSubVariableOp": lambda var, grad: (var - grad,),
    "ResourceScatterAdd": lambda var, indices, grad: (var + grad,),
    "ResourceScatterSub": lambda var, indices, grad: (var - grad,),
}

"""Reward models in files.

A file is a NumPy archive. "jaxrl_reward" is JSON: the format, the spaces and the arguments of `RewardModel.init`. The
other members are the weights and the statistics, named by their paths.
"""

import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import spaces
from jaxrl.core import modes
from jaxrl.core.types import Array, Table
from jaxrl.data.formats import space_text
from jaxrl.data.formats.reading import blamed
from jaxrl.networks.torsos import Activation, Module
from jaxrl.rewards.fitting import RewardModel
from jaxrl.system import files

FORMAT = 1
_HEADER = "jaxrl_reward"


@modes.on_host()
def save(path: str | os.PathLike[str], model: RewardModel, *, overwrite: bool = False) -> None:
    """Write a reward model to one file, such as "reward.npz". A crash leaves no half of it."""
    if not isinstance(model, RewardModel):
        raise TypeError(f"model must be a RewardModel, such as fit.model, but is a {type(model).__name__}.")
    if (path := files.absolute(path)).exists() and not overwrite:
        raise ValueError(f"{path} exists; choose another name, or pass overwrite=True.")
    header: dict[str, object] = {"format": FORMAT, **space_text.write(model.spec)}
    for name, space in space_text.read_spaces(header).items():
        if not spaces.are_alike(space, getattr(model.spec, name)):
            raise ValueError(f"the model's {name} cannot be stored; make all of its keys text.")
    mlp, network = model.model.mlp, model.model.network
    header |= {
        "inputs": list(spaces.as_tree(model.model.spec.observation_space)),
        "num_envs": model.spec.num_envs,
        "hidden": list(mlp.hidden),
        "activation": mlp.activation if isinstance(mlp.activation, str) else None,
        "network": None if network is None else type(network).__name__,
    }
    arrays: Table = _named(model) | {_HEADER: json.dumps(header)}
    with files.replacing(path, "wb") as file:
        np.savez(file, **arrays)


@modes.on_host()
def load(
    path: str | os.PathLike[str], *, network: Module | None = None, activation: Activation | None = None
) -> RewardModel:
    """The reward model that `save` wrote. No code in the file is run.

    Args:
        network: The model's own module, if it has one, since a file holds no code.
        activation: Likewise, if the model's is a function rather than a name.

    Raises:
        jaxrl.data.DataError: If the file is missing, damaged or does not fit `network`.
    """
    path = files.absolute(path)
    with blamed(path), open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if _HEADER not in archive:
            raise ValueError("it is not a reward model; those come from jaxrl.rewards.save.")
        header = json.loads(str(archive[_HEADER]))
        if header["format"] != FORMAT:
            raise ValueError(
                f"it has the format {header['format']!r}, but this jaxrl reads up to {FORMAT}; upgrade jaxrl."
            )
        if header["network"] is not None and network is None:
            raise ValueError(f"the model has a network of its own, a {header['network']}; pass it as network=.")
        if header["activation"] is None and activation is None:
            raise ValueError("the model's activation is a function; pass it as activation=.")
        if header["activation"] is not None and activation not in (None, header["activation"]):
            raise ValueError(f"the model's activation is {header['activation']!r}; leave out activation=.")
        spec = spaces.Spec(**space_text.read_spaces(header), num_envs=header["num_envs"])
        settings = {"inputs": header["inputs"], "hidden": header["hidden"], "network": network}
        settings["activation"] = header["activation"] or activation
        shapes = jax.eval_shape(lambda: RewardModel.init(spec, **settings))
        needed, arrays = _named(shapes), {name: archive[name] for name in archive if name != _HEADER}
        for name in sorted(needed.keys() | arrays.keys()):
            found, shape = (side[name].shape if name in side else "nothing" for side in (arrays, needed))
            if found != shape:
                raise ValueError(f"it has {found} for {name}, but the model needs {shape}.")
        structure: Any = jax.tree.structure(shapes)
        return structure.unflatten(jnp.asarray(arrays[name], leaf.dtype) for name, leaf in needed.items())


def _named(model: RewardModel) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(model)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError("two arrays of the model would be stored under one name; use keys without a slash.")
    return named

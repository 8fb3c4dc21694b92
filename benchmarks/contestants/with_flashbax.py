"""flashbax's prioritised item buffer, or a DQN loop on its uniform one."""

import flashbax
import jax

from contestants import plain_dqn, rounds


def prepare(library, w):
    if w["algorithm"] == "dqn":
        return plain_dqn.prepare(w)
    buffer = flashbax.make_prioritised_item_buffer(
        max_length=w["capacity"],
        min_length=1,
        sample_batch_size=w["batch_size"],
        add_batches=True,
        priority_exponent=w["alpha"],
        device=jax.default_backend(),
    )

    def sample(key, state):
        drawn = buffer.sample(state, key)
        return drawn.experience, drawn.indices

    return rounds.prepare(w, init=buffer.init, add=buffer.add, sample=sample, set_priorities=buffer.set_priorities)

"""The parts that agents are made of. `jaxrl.agents` exports the public ones."""

docs_dir: build/manual
markdown_extensions:
- pymdownx.superfences
- toc:
    permalink: true
nav:
- index.md
- Getting started:
  - tutorial.md
  - concepts.md
  - choosing.md
  - troubleshooting.md
  - coming-from.md
- Guides:
  - guide.md
  - Environments:
    - environments.md
    - own-environment.md
  - Experiments:
    - training.md
    - runs.md
    - seeing.md
    - sweeps.md
    - comparing.md
    - fine-tuning.md
    - deployment.md
  - Data and rewards:
    - data.md
    - rewards.md
  - Extending:
    - networks.md
    - own-agent.md
  - Speed:
    - cpu.md
    - accelerators.md
    - scaling.md
- Reference:
  - Algorithms:
    - agents.md
    - settings.md
    - ppo.md
    - dqn.md
    - sac.md
    - ddpg.md
    - imitation.md
    - memory.md
    - teams.md
    - skills.md
    - meta-learning.md
  - functions.md
  - replay.md
  - glossary.md
  - benchmarks.md
  - limits.md
  - contributing.md
- API:
  - reference/jaxrl.md
  - reference/jaxrl.agents.md
  - reference/jaxrl.agents.checks.md
  - reference/jaxrl.agents.rules.md
  - reference/jaxrl.arrays.md
  - reference/jaxrl.data.md
  - reference/jaxrl.distributions.md
  - reference/jaxrl.envs.md
  - reference/jaxrl.envs.wrappers.md
  - reference/jaxrl.exploration.md
  - reference/jaxrl.losses.md
  - reference/jaxrl.networks.md
  - reference/jaxrl.networks.heads.md
  - reference/jaxrl.networks.noisy.md
  - reference/jaxrl.normalize.md
  - reference/jaxrl.parallel.md
  - reference/jaxrl.presets.md
  - reference/jaxrl.replay.md
  - reference/jaxrl.replay.sum_tree.md
  - reference/jaxrl.returns.md
  - reference/jaxrl.rewards.md
  - reference/jaxrl.schedules.md
  - reference/jaxrl.spaces.md
  - reference/jaxrl.stats.md
  - reference/jaxrl.targets.md
  - reference/jaxrl.training.md
  - reference/jaxrl.transforms.md
  - reference/jaxrl.types.md
plugins:
- search
- mkdocstrings:
    handlers:
      python:
        options:
          docstring_options:
            warn_missing_types: false
          docstring_section_style: list
          extensions:
          - docs/signatures.py
          force_inspection: true
          inherited_members: true
          merge_init_into_class: true
          separate_signature: true
          show_bases: false
          show_if_no_docstring: true
          show_labels: false
          show_root_full_path: false
          show_root_heading: true
          show_source: false
site_description: Functional reinforcement learning in JAX
site_name: jaxrl
theme:
  features:
  - content.code.copy
  - navigation.sections
  font: false
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

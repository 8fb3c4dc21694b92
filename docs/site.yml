site_name: jaxrl
site_description: Functional reinforcement learning in JAX
use_directory_urls: false # So that site/index.html opens with no server.
docs_dir: build/manual
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  font: false
  features: [content.code.copy, navigation.sections]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # Records are dataclasses, and agents share methods, in ways that only running shows.
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/signatures.py]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_labels: false

nav:
  - index.md
  - Getting started: [tutorial.md, concepts.md, choosing.md, troubleshooting.md, coming-from.md]
  - Guides:
      - guide.md
      - from-logs.md
      - Environments: [environments.md, own-environment.md]
      - Experiments: [training.md, runs.md, seeing.md, sweeps.md, comparing.md, fine-tuning.md, deployment.md]
      - Data and rewards: [data.md, rewards.md]
      - Extending: [networks.md, own-agent.md]
      - Speed: [cpu.md, accelerators.md, scaling.md]
  - Reference:
      - Algorithms: [agents.md, settings.md, ppo.md, dqn.md, sac.md, ddpg.md, imitation.md, dagger.md, constraints.md, memory.md, teams.md, games.md, skills.md, meta-learning.md]
      - functions.md
      - replay.md
      - benchmarks.md
      - limits.md
      - changelog.md
      - contributing.md

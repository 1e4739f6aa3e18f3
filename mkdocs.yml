site_name: cleanrl-ppo
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, toc.integrate]
extra_css: [wide.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
markdown_extensions:
  - attr_list
  - md_in_html
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Learn:
      - index.md
      - line-by-line.md
      - metrics.md
      - pendulum.md
  - How to:
      - robots.md
      - own-task.md
      - environments.md
      - editing.md
      - trained.md
      - launch.md
      - distributed.md
      - compare.md
      - tune.md
      - diagnose.md
      - paper.md
      - coming-from.md
  - Reference:
      - continuous.md
      - replay.md
      - discrete.md
      - atari.md
      - recurrent.md
      - structured.md
      - multi-agent.md
      - variants.md
      - flags.md
      - runs.md
      - api.md
      - reliability.md
      - limits.md
      - contributing.md
  - Results:
      - results.md
      - results-other.md
      - defaults.md
      - speed.md

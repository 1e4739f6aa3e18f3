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
  - Scripts:
      - continuous.md
      - defaults.md
      - discrete.md
      - atari.md
      - recurrent.md
      - variants.md
      - speed.md
  - How to:
      - environments.md
      - editing.md
      - launch.md
      - compare.md
      - trained.md
      - coming-from.md
  - Reference:
      - flags.md
      - runs.md
      - reliability.md
      - limits.md
      - contributing.md

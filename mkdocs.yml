site_name: gbdt-fast
site_description: Fast gradient-boosted decision trees in Python and Numba

theme:
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

nav:
  - index.md
  - User guide:
      - data.md
      - training.md
      - validation.md
      - explaining.md
      - features.md
      - outputs.md
      - recipes.md
      - migrating.md
  - Deployment:
      - production.md
      - privacy.md
      - scaling.md
      - interchange.md
  - Reference:
      - api.md
      - settings.md
      - command-line.md
      - defaults.md
      - model-file.md
  - Internals:
      - algorithm.md
      - architecture.md
      - benchmarks.md

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: false
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

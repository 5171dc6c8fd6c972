site_name: ffbjax
use_directory_urls: false # so that the site opens from a folder
hooks: [docs/hooks.py]

# Paths start at the repository's top. docs/hooks.py adds the API reference after the guides.
nav:
  - Start:
      - Overview: README.md
      - docs/installing.md
      - docs/tutorial.md
  - Guides:
      - docs/transform.md
      - docs/lengths.md
      - docs/rotation.md
      - docs/quantization.md
      - docs/codes.md
      - docs/recipes.md
      - docs/layers.md
      - docs/nets.md
      - docs/training.md
      - docs/search.md
      - docs/strategies.md
      - docs/low-rank.md
      - docs/reinforcement-learning.md
      - docs/runs.md
      - docs/models.md
      - docs/many-devices.md
      - docs/local-fields.md
      - docs/boltzmann.md
      - docs/saving.md
      - docs/backends.md
      - docs/gpu.md
      - docs/command.md
  - Measurements:
      - docs/evidence.md
      - docs/speed.md
      - docs/search-benchmarks.md
  - Development:
      - docs/development.md
      - kernels/README.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub makes anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:AsMarkdown"]
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            inherited_members: true
            line_length: 90
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_symbol_type_heading: true

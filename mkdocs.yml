site_name: jaxconv
site_description: Fast, exact convolutions for JAX
site_dir: build/site
strict: true

nav:
  - index.md
  - Using it:
      - switching.md
      - serving.md
      - convolutions.md
      - sequences.md
      - devices.md
      - tuning.md
  - Reference:
      - api.md
      - commands.md
      - numerics.md
      - performance.md
  - Working on it:
      - architecture.md
      - kernels.md
      - development.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

site_name: ccvjax
site_description: ccv's model API as a functional model compiler on JAX, Flax and optax

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start: index.md
  - Guides:
      - models.md
      - training.md
      - pretrained.md
      - memory.md
      - devices.md
      - files.md
      - from-ccv.md
  - Hot operations:
      - attention.md
      - experts.md
      - detection.md
      - backends.md
      - performance.md
  - Reference:
      - cx: reference/ccvjax.md
      - reference/layers.md
      - reference/ops.md
      - reference/losses.md
      - reference/models.md
  - contributing.md

exclude_docs: "*.py"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

# Links name files, so that site/ can be read straight from the disk.
use_directory_urls: false

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/module_signatures.py]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_toc_entry: false
            show_source: false

site_name: hyperjax
strict: true
use_directory_urls: false  # So that site/index.html works without a server.
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [scripts/fence_examples.py]
            filters: public
            heading_level: 3
            merge_init_into_class: true
            show_root_full_path: false
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - layers.md
  - linen.md
  - nnx.md
  - functions.md
  - sequences.md
  - adapters.md
  - capsules.md
  - models.md
  - data.md
  - training.md
  - tasks.md
  - your-own.md
  - weights.md
  - trained-models.md
  - reports.md
  - work-folder.md
  - results.md
  - speed.md
  - kernels.md
  - gpu.md
  - differences.md
  - problems.md
  - api.md
  - contributing.md

site_name: bayesjax
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            docstring_options:
              warn_missing_types: false
nav:
  - index.md
  - Models:
      - models.md
      - formulas.md
      - interop.md
      - from-r.md
  - Evidence:
      - methods.md
      - variational.md
      - chib.md
      - sun.md
      - gaussian.md
  - Comparison:
      - comparison.md
      - averaging.md
      - reversible-jump.md
      - selection.md
      - plots.md
  - At scale:
      - batches.md
      - gradients.md
      - devices.md
      - speed.md
  - Reference:
      - api.md
      - benchmarks.md
      - architecture.md

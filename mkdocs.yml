site_name: keras_optim
site_dir: output/site
strict: true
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
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              # A class also takes the arguments of its base, by keyword.
              warn_unknown_params: false
nav:
  - index.md
  - getting-started.md
  - choosing.md
  - auto-muon.md
  - recipes.md
  - routing.md
  - step.md
  - diagnosis.md
  - custom-steps.md
  - tables-and-averaging.md
  - memory.md
  - eight-bits.md
  - devices.md
  - speed.md
  - your-own-optimizer.md
  - migrating.md
  - boundary.md
  - reference.md
  - api.md
  - methods.md

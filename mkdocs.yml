site_name: claimcard
site_dir: build/manual
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, returns_named_value: false}
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
nav:
  - Use:
      - index.md
      - audit.md
      - files.md
      - pairs.md
      - card.md
      - report.md
      - models.md
      - long-runs.md
      - site-investigation.md
  - Method:
      - method.md
      - profile.md
      - error-rates.md
  - Geometry:
      - discovery.md
      - views.md
      - geometry.md
  - Reference:
      - api.md
      - formats.md
      - limits.md
      - speed.md
      - architecture.md

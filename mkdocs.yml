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
  - Start:
      - index.md
      - engineers.md
      - researchers.md
  - Tutorials:
      - tutorials/first-audit.md
      - tutorials/text-classifier.md
      - tutorials/hidden-shortcut.md
      - tutorials/real-model.md
      - tutorials/plant-investigation.md
      - tutorials/indirect-objects.md
      - tutorials/greater-than.md
      - tutorials/stated-opinion.md
  - User guide:
      - how-to/make-pairs.md
      - how-to/audit-a-table.md
      - how-to/load-a-model.md
      - how-to/audit-replies.md
      - how-to/audit-a-service.md
      - how-to/audit-a-judge.md
      - how-to/screen.md
      - how-to/repair.md
      - how-to/gate.md
      - how-to/monitor.md
      - how-to/long-runs.md
      - how-to/find-the-unit.md
  - Reference:
      - reference/card.md
      - reference/command.md
      - reference/files.md
      - reference/sites.md
      - reference/readout-geometry.md
      - reference/formats.md
      - reference/api.md
      - glossary.md
  - Methods and evidence:
      - explanation/method.md
      - explanation/ladder.md
      - explanation/error-rates.md
      - explanation/known-results.md
      - explanation/speed.md
      - explanation/architecture.md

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
      - glossary.md
  - Tutorials:
      - tutorials/hidden-shortcut.md
      - tutorials/first-audit.md
      - tutorials/text-classifier.md
      - tutorials/plant-investigation.md
      - tutorials/indirect-objects.md
      - tutorials/stated-opinion.md
  - How-to guides:
      - how-to/load-a-model.md
      - how-to/screen.md
      - how-to/make-pairs.md
      - how-to/audit-a-file.md
      - how-to/audit-a-table.md
      - how-to/audit-replies.md
      - how-to/match-your-deployment.md
      - how-to/repair.md
      - how-to/gate.md
      - how-to/share-cards.md
      - how-to/long-runs.md
      - how-to/find-the-unit.md
      - how-to/test-your-direction.md
      - how-to/edit-activations.md
      - how-to/test-a-causal-model.md
      - how-to/use-an-autoencoder.md
      - how-to/steer.md
      - how-to/view-layers.md
      - how-to/readout-directions.md
  - Reference:
      - reference/card.md
      - reference/command.md
      - reference/examples.md
      - reference/files.md
      - reference/models.md
      - reference/predictors.md
      - reference/sites.md
      - reference/candidates.md
      - reference/measures.md
      - reference/readout-geometry.md
      - reference/api.md
      - reference/formats.md
      - reference/limits.md
  - Explanation:
      - explanation/decodable-or-used.md
      - explanation/method.md
      - explanation/ladder.md
      - explanation/screening.md
      - explanation/repair.md
      - explanation/error-rates.md
      - explanation/known-results.md
      - explanation/readout-geometry.md
      - explanation/speed.md
      - explanation/architecture.md

# Zensical's settings. docs/build.py puts this file beside the folder `manual`, which is laid out as the repository is.
site_name: jaxshard
docs_dir: manual
use_directory_urls: false # So that the site can be read from the disk, with no server.
strict: true
exclude_docs: |
  /docs/*.py
  __pycache__/

theme:
  font: false # Nothing is fetched from elsewhere.
  features: [navigation.sections, navigation.footer, content.code.copy]

extra: {homepage: index.html} # The logo would link to the folder.
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search # It needs a server. The plugin `offline` would lift that, but fetches a script from elsewhere.
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["manual/docs/docstrings.py:AsUsersSeeIt"]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_", "^__(len|getitem|getitems)__$"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
      - docs/concepts.md
  - Your job:
      - docs/guides/images.md
      - docs/guides/language-models.md
      - docs/guides/fine-tuning.md
      - docs/guides/trainers.md
      - docs/guides/tables.md
      - docs/guides/robotics.md
      - docs/guides/speech.md
  - Files:
      - docs/sources.md
      - docs/parquet.md
      - docs/text-files.md
      - docs/tfrecord.md
      - docs/object-storage.md
      - docs/extending.md
  - Preparing data:
      - docs/views.md
      - docs/packing.md
      - docs/mixtures.md
      - docs/writing.md
  - Batches:
      - docs/batches.md
      - docs/images.md
      - docs/shapes.md
      - docs/shuffles.md
  - Running:
      - docs/hosts.md
      - docs/large-runs.md
      - docs/checkpoints.md
      - docs/steering.md
      - docs/grain.md
      - docs/performance.md
      - docs/pitfalls.md
  - Look-up:
      - docs/reference.md
      - docs/configs.md
      - The command: docs/command.md
      - docs/formats.md
      - benchmarks/README.md
      - CHANGELOG.md
  - Contributing:
      - docs/architecture.md

site_name: streamshards
strict: true
use_directory_urls: false
theme: readthedocs
hooks: [tools/docs_hooks.py]
validation: {anchors: warn, omitted_files: warn}
markdown_extensions: [pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {returns_multiple_items: false}
nav:
  - index.md
  - tutorial.md
  - Examples: examples/README.md
  - training.md
  - shapes.md
  - conversations.md
  - other-data.md
  - reading.md
  - extending.md
  - from-webdataset.md
  - captioning.md
  - servers.md
  - curating.md
  - cleaning.md
  - jobs.md
  - commands.md
  - reference.md
  - performance.md
  - upgrading.md
  - internals.md
  - CONTRIBUTING.md

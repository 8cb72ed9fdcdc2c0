site_name: attnlayers
site_description: The attention layers of image restoration, as drop-in PyTorch modules

nav:
  - Quick start: index.md
  - Write a layer:
      - Write your own layer: your-layer.md
      - Attention patterns: patterns.md
      - Slots and hosts: slots.md
  - Use a layer:
      - Choosing a layer: layers/index.md
      - In your own model: layers/contract.md
      - MLAW and EAA: layers/mlaan.md
      - HAB and OCAB: layers/hat.md
      - TDCA, ADR and AC-MSA: layers/atd.md
      - Cascading blocks: layers/carn.md
      - Linear attention: layers/lagan.md
      - Sliding and transposed: layers/sliding.md
  - Use trained weights:
      - Upscaling images: upscaling.md
      - Loading and saving models: models.md
      - Model cards: cards.md
      - Exporting: exporting.md
  - Train:
      - Your own network: tutorial.md
      - Training recipes: training.md
      - Your own data and losses: own-data.md
      - Coming from BasicSR: basicsr.md
      - Registering a network: adding-a-network.md
      - A GAN from one image: generating.md
  - Measure:
      - PSNR and SSIM: scoring.md
      - Analysing a model: explaining.md
  - Go faster:
      - Speed on the CPU: speed.md
      - Using a GPU: gpu.md
      - Benchmarks: benchmarks.md
  - API reference:
      - Layers: api/layers.md
      - Operations: api/ops.md
      - Testing: api/testing.md
      - Models: api/models.md
      - Analysis: api/analysis.md
  - Papers: papers.md

exclude_docs: |
  hooks.py
  __pycache__/
  results/*.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [site.css]
hooks: [docs/hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list # tables are too wide for a phone
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^(reset_parameters|attend|order|added_settings|extra_repr|tiling|reconstruct|blend|temperature|block_stacks|make_conv|make_tail|pad|upsamplers)$"]

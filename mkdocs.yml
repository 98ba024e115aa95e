site_name: shardpipe
site_description: Exact, fast, resumable PyTorch batches from WebDataset tar shards
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a disk

theme:
  name: material
  font: false  # or every page would fetch fonts from Google
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight: {default_lang: python}  # for the indented examples in docstrings
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [tools/docs_hooks.py]
watch: [shardpipe, CHANGELOG.md, CONTRIBUTING.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {ignore_init_summary: true}
            docstring_section_style: list
            extensions: [tools/docs_hooks.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Start here:
      - Overview: index.md
      - start/installation.md
      - start/quickstart.md
      - start/concepts.md
      - start/troubleshooting.md
  - Jobs:
      - Diffusion: jobs/diffusion.md
      - Training on latents: jobs/latents.md
      - Video: jobs/video.md
      - Scenes of long videos: jobs/scenes.md
      - Action recognition: jobs/actions.md
      - Speech: jobs/speech.md
      - Qwen-VL and NaViT, packed: jobs/packs.md
      - Vision-language, by length: jobs/vision-language.md
      - Classification: jobs/imagenet.md
      - CLIP: jobs/clip.md
      - DINO: jobs/multi-crop.md
      - Detection: jobs/detection.md
      - Instance masks and keypoints: jobs/instances.md
      - YOLO: jobs/yolo.md
      - Segmentation: jobs/segmentation.md
      - Volumes and rasters: jobs/volumes.md
  - Guides:
      - Prepare the data:
          - guides/indexing.md
          - guides/packing.md
          - guides/cluster.md
          - guides/writing.md
          - guides/inspecting.md
          - guides/remote.md
      - Choose what a batch holds:
          - guides/streams.md
          - guides/fields.md
          - guides/crops.md
          - guides/transforms.md
          - guides/datasets.md
          - guides/mixing.md
      - Train:
          - guides/loader.md
          - guides/frameworks.md
          - guides/trainer.md
          - guides/pixel-cache.md
          - guides/gpu.md
          - guides/precompute.md
          - guides/webdataset.md
          - guides/recipes.md
  - Reference:
      - Classes and functions:
          - reference/streams.md
          - reference/datasets.md
          - reference/buckets.md
          - reference/fields.md
          - reference/webdataset.md
          - reference/frameworks.md
      - The command line:
          - reference/commands.md
          - reference/environment.md
      - Rules and formats:
          - reference/batches.md
          - reference/input.md
          - reference/indexing.md
          - reference/pack.md
          - reference/stores.md
          - reference/details.md
          - reference/formats.md
      - reference/changelog.md
  - Internals:
      - internals/architecture.md
      - internals/order.md
      - internals/speed.md
      - internals/contributing.md

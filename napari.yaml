name: napari-rankmix
display_name: RankMix
categories: [Annotation, IO, Visualization]
contributions:
  commands:
    - id: napari-rankmix.read
      title: Open a whole-slide image or a RankMix project
      python_name: napari_rankmix.gui.napari_reader:get_reader
    - id: napari-rankmix.review
      title: Review slides
      python_name: napari_rankmix.gui.review_widget:ReviewWidget
    - id: napari-rankmix.sample
      title: Make a synthetic slide
      python_name: napari_rankmix.gui.napari_reader:create_sample_slide
  readers:
    - command: napari-rankmix.read
      accepts_directories: true
      filename_patterns:
        ["*.svs", "*.ndpi", "*.mrxs", "*.scn", "*.bif", "*.dcm", "*.tif", "*.tiff", "*.zarr", "*.png", "*.jpg", "*.jpeg",
         "*project.toml"]
  widgets:
    - command: napari-rankmix.review
      display_name: Review
  sample_data:
    - command: napari-rankmix.sample
      key: synthetic-slide
      display_name: Synthetic H&E-like slide

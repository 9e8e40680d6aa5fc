"""Review whole-slide heatmaps and retrain on the reviews. Programs use `napari_rankmix.api`."""

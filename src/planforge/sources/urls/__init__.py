"""Models and datasets by URL. `downloads` is the way in; fsspec is loaded only when a source is asked."""

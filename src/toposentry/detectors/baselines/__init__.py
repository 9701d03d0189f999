"""Published per-image detectors, which the default detector is measured against."""

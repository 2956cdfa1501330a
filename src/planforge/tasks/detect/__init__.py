"""Object detection: boxes on the photo, scored by COCO mAP."""
